"""The fixture ``rdma_cluster``, and the marker that gives it options."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ._cluster import Cluster


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "rdma_cluster(**options): options of `softverbs cluster` for the fixture, such as hosts=3",
    )


@pytest.fixture
def rdma_cluster(request: pytest.FixtureRequest) -> Iterator[Cluster]:
    """An RDMA cluster for this test alone. The marker `rdma_cluster` gives it options."""
    __tracebackhide__ = True
    options: dict[str, object] = {}
    # The test's own marker comes first, and beats those of its class and its module.
    for marker in request.node.iter_markers("rdma_cluster"):
        if marker.args:
            raise TypeError("the marker rdma_cluster takes only keywords, such as hosts=3")
        options = {**marker.kwargs, **options}
    with Cluster(**{**options, **getattr(request, "param", {})}) as cluster:
        yield cluster


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Adds to a failure what has happened on each host of the clusters that the test was given."""
    report = (yield).get_result()
    fixtures = getattr(item, "funcargs", None) or {}
    clusters = {value for value in fixtures.values() if isinstance(value, Cluster)}
    for cluster in clusters if report.failed else ():
        sections = ((f"softverbs {host}", host.report()) for host in cluster.hosts)
        report.sections.extend((title, text) for title, text in sections if text)
