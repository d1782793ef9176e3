from einsmith.cli.antares.main import main

main()
