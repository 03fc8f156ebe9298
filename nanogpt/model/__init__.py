"""The GPT, its loss, the adapter for stock models, and sampling."""
