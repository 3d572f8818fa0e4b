"""MCP and nothing else: the app, its transports and the tool definitions."""
