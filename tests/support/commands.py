"""Runs a command of bench/ in this process."""

import sys
from unittest.mock import patch


def run_main(module, *arguments):
    with patch.object(sys, "argv", [module.__file__, *map(str, arguments)]):
        return module.main()
