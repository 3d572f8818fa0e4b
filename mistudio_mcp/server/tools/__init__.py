"""Every tool, in the order of the workflow."""

from mistudio_mcp.server.tools import assets, capture, discovery, guide, tasks, validation

TOOLS = [*guide.TOOLS, *assets.TOOLS, *capture.TOOLS, *discovery.TOOLS, *validation.TOOLS, *tasks.TOOLS]
