from fedwatt_coordinator.cli import main

main(prog_name="fedwatt")
