from mistudio_mcp.cli import app

app(prog_name="mistudio-mcp")
