from sealfed.cli import app

app(prog_name="sealfed")
