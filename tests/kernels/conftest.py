from tests.kernels.single_op import prepare


def pytest_runtest_setup(item):
    """Skips before Hypothesis starts, which would report a skip as a failing example."""
    if form := getattr(item, "callspec", None) and item.callspec.params.get("form"):
        prepare(form)
