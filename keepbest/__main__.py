from keepbest.cli.main import main

main()
