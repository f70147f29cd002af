"""The `paddock` command. Slow imports go inside the commands, to keep `--help` fast."""
