from fedwatt_agent.cli import main

main(prog_name="fedwatt-agent")
