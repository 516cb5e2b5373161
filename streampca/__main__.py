from streampca.cli import main

main()
