from ibwire.cli import main

main()
