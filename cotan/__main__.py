"""`python -m cotan` is the `cotan` command."""

from cotan._cli import main

if __name__ == "__main__":
    main()
