#!/usr/bin/env python
"""Train or evaluate AC-FPN. The same as ``acfpn train``; see ``--help``."""

from acfpn_cli import train_main

if __name__ == "__main__":
    train_main()
