"""pdb, with a help topic for `show`."""

import inspect
import pdb

from reference.debugger.show import show

# Plain pdb would answer these with "No help for '(show)'", a function's repr, and a TypeError.
HELP_REQUESTS = ("help(show)", "show", "show()")


class ShowPdb(pdb.Pdb):
    def help_show(self) -> None:
        self.message(inspect.getdoc(show) or "")

    def onecmd(self, line: str) -> bool:
        if line.strip() in HELP_REQUESTS:
            line = "help show"
        return super().onecmd(line)
