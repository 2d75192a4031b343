from tests.core.conftest import migrated_template, outbox_dsn  # noqa: F401


def pytest_generate_tests(metafunc):
    seeds = metafunc.config.getoption("--seeds")
    # A run under load takes longer, so it gets fewer.
    for name, count in {"seed": seeds, "load_seed": seeds * 2 // 5}.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, range(count))
