from ucvme.cli import main

main()
