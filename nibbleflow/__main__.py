from nibbleflow.cli.main import main

main()
