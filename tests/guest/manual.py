"""The code blocks of the manual's section on systemd, so that what runs is what users read."""

import re

from tests.support.runner import ROOT


def _block(language):
    section = (ROOT / "docs/deployment.md").read_text().partition("\n## systemd\n")[2].partition("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)[0]


def install_steps():
    """The commands, without root's prompt."""
    return re.findall(r"^# (.+)", _block("console"), re.MULTILINE)


def kafka_password_drop_in():
    return _block("ini")
