"""Gathers the subcommands of `fedwatt`. Each imports its heavy dependencies when run, as they may not be installed."""

import click

from fedwatt.cli import (
    account,
    aggregator,
    enrollment,
    epos,
    fleet,
    inventory,
    keeper,
    planning,
    results,
    service,
    setup_page,
    tables,
    tasks,
    training,
    upkeep,
)
from fedwatt_common import console, logs


@click.group(
    cls=console.Commands,
    commands=[
        *(training.export, training.serve, training.simulate, training.demo),
        *(service.service, tasks.submit, tasks.tasks, tasks.pause, tasks.resume, tasks.cancel, tasks.remove),
        *(inventory.devices, upkeep.backup, upkeep.restore, upkeep.prune),
        *(fleet.init, enrollment.enroll, enrollment.revoke, fleet.broker, setup_page.setup_page),
        *(keeper.keeper, aggregator.aggregator),
        *(results.report, results.status, results.dashboard, account.account, tables.schema, tables.score),
        *(planning.sweep, planning.predict, planning.tune, epos.plan),
    ],
)
@click.version_option(package_name="fedwatt")
def main() -> None:
    """Federated learning on edge devices, priced in joules and CO2e."""
    logs.to_stderr()
