from kvrelay.cli.main import main

main()
