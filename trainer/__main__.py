"""`python -m fulmen` is the `fulmen` command."""

from fulmen.command import main

if __name__ == "__main__":
    main()
