"""`python -m attn_core` is the `attn` command."""

from attn_core._cli.main import main

main()
