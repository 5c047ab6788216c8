import pytest
from harness import CROSSREP, Process


@pytest.fixture(scope="session")
def server():
    with Process(
        [CROSSREP, "serve", "--listen=127.0.0.1:0", "--workers=2", "--heartbeat-timeout=5m"]
    ) as process:
        yield process.expect(r"listening on (\S+)\n")[1]
