import re

from tests.support.runner import ROOT


def block(page, heading, language):
    """The first code block in this language after a heading of the manual."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.search(rf"^#+ {re.escape(heading)}\n.*?^```{language}\n(.*?)^```", text, re.M | re.S)[1]
