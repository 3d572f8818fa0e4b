"""An MCP server for circuit research on language models with sparse autoencoders."""

__version__ = "0.1.0"
