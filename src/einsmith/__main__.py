from einsmith.cli.main import main

main()
