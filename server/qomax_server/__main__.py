from qomax_server.cli import main

main(prog_name="qomax")
