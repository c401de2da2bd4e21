"""`--passed=FILE` lets a second environment run only the tests that a first one had to skip."""

from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--passed", type=Path, metavar="FILE", help="leave out the tests in FILE, and add those that pass")


def pytest_collection_modifyitems(config, items):
    if (path := config.getoption("passed")) and path.exists():
        passed = set(path.read_text(encoding="utf-8").splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if (path := config.getoption("passed")) and not hasattr(config, "workerinput"):  # xdist's workers report here too
        with path.open("a", encoding="utf-8") as file:
            file.writelines(f"{report.nodeid}\n" for report in terminalreporter.stats.get("passed", ()))
