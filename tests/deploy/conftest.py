import pytest

from relay.sandbox import Workspace
from tests.deploy.image import build
from tests.deploy.support import run
from tests.support.programs import program
from tests.support.released import COMMIT
from tests.support.runner import ROOT


@pytest.fixture(scope="session")
def builds():
    """A folder for images. Tests that use one share the xdist group "images", so that each is built once."""
    with Workspace() as workspace:
        yield workspace.path


@pytest.fixture(scope="session")
def image(builds):
    return build(ROOT, builds)


@pytest.fixture(scope="session")
def released_tree(builds):
    run(program("git"), "-C", ROOT, "archive", "--prefix=released/", f"--output={builds}/tree.tar", COMMIT)
    run("tar", "-xf", "tree.tar", cwd=builds)
    return builds / "released"


@pytest.fixture(scope="session")
def released_image(released_tree, builds):
    return build(released_tree, builds)
