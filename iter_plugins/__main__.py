from iter_plugins.cli.main import main

main()
