"""The benchmark: each stage beside the usual way of doing it."""

from mistudio_mcp.server.lifecycle import prepare_environment

prepare_environment()
