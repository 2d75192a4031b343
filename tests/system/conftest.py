from tests.core.conftest import migrated_template, outbox_dsn  # noqa: F401


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--seeds")))
