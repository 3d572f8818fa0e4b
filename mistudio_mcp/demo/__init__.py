"""The demo: a real MCP client that takes a model from text to validated edges."""
