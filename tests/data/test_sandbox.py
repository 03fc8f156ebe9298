"""The oracle is `transformers`, on the templates that TRL ships."""

import re
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from nanogpt.data.chat.sandbox import Template, TemplateRefusal, TemplateRunaway
from nanogpt.errors import UserError

VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
QUESTION = [{"role": "user", "content": "Why?"}]
LOOP = "{% for a in range(3000) %}{% for b in range(3000) %}BODY{% endfor %}{% endfor %}"
GROW = "{% set n = namespace(x=START) %}{% for a in range(24) %}{% set n.x = NEXT %}{% endfor %}{{ n.x }}"


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3_training", "gptoss", "deepseekv3", "glm4moe"])
def test_a_real_template_gives_the_text_that_transformers_gives(name):
    source = (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    source = re.sub(r"strftime_now\(.*?\)", "'today'", source)
    turn = [*QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nSo."}]
    for messages in (QUESTION, [{"role": "system", "content": "Be brief. " * 9000}, *turn * 100]):
        (expected,), _ = render_jinja_template([messages], chat_template=source, **VARIABLES)
        assert Template(source, VARIABLES).render(messages, add_generation_prompt=False) == expected


def test_operations_that_can_grow_still_work_at_a_usual_size():
    source = (
        "{{ '-' * 3 }}{{ 2 ** 3 * 5 % 7 }}{{ '%s=%03d' % ('a', 7) }}{{ '{}:{:>3}'.format('b', 1) }}"
        "{{ messages | map(attribute='role') | join(', ') }}{{ '+'.join('abc' | map('upper')) }}"
        "{% filter center(7) %}x{% endfilter %}{% set t | upper %}a{% endset %}{{ t.replace('A', 'bb')[1:] }}"
        "{% for a, b in [(1, [])] recursive %}{{ a }}{{ loop(b) }}{% endfor %}{{ messages | tojson(indent=2) }}"
    )
    (expected,), _ = render_jinja_template([QUESTION], chat_template=source)
    assert Template(source, {}).render(QUESTION, add_generation_prompt=False) == expected


@pytest.mark.parametrize(
    "source",
    [  # each would end by itself, so that a failure does not hang the tests or fill the memory
        LOOP.replace("BODY", ""),
        LOOP.replace("BODY", "more"),
        "{% for a in range(3000) %}{% for b in range(3000) if false %}{% endfor %}{% endfor %}",
        "{% for a in range(300) %}{{ 'x' * 1000 }}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(18) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        GROW.replace("START", "'x'").replace("NEXT", "n.x ~ n.x"),
        GROW.replace("START", "1").replace("NEXT", "[n.x, n.x]"),
        GROW.replace("START", "1").replace("NEXT", "{'a': n.x, 'b': n.x}.items()"),
        "{% set r = range(50000) %}{% for a in range(50) %}{{ r | select('none') | list }}{% endfor %}",
        GROW.replace("START", "2").replace("NEXT", "n.x * n.x"),
        # No machine has this much memory, so only a check made beforehand gives the right error.
        "{{ 'x' * 10**15 }}",
        "{{ 10**15 * [1] }}",
        "{{ 'x'.ljust(10**15) }}",
        "{{ 'x' | center(1000000000000000) }}",
        "{{ ['x'] | map('center', 10**15) | list }}",
        "{{ '%1000000000000000d' % 1 }}",
        "{{ '{:{}}'.format(1, 10**15) }}",
        "{{ [1] | tojson(indent=10**15) }}",
        "{{ ('x' * 9000).replace('x', 'x' * 9000) }}",
        "{{ range(9000) | join('x' * 9000) }}",
    ],
)
def test_a_template_that_runs_away_is_stopped_in_any_thread(source):
    with ThreadPoolExecutor(1) as pool, pytest.raises(TemplateRunaway):
        pool.submit(Template(source, {}).render, QUESTION, add_generation_prompt=True).result()


@pytest.mark.parametrize("source", ["{{ raise_exception('No.') }}", "{{ 1 // 0 }}", "{{ range(10**9) }}"])
def test_a_template_that_fails_is_refused(source):
    with pytest.raises(TemplateRefusal):
        Template(source, {}).render(QUESTION, add_generation_prompt=True)


def test_a_template_that_is_not_jinja_is_refused():
    with pytest.raises(UserError):
        Template("{% for %}", {})
