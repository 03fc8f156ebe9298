from nanogpt.cli.main import main

main()
