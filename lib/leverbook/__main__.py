from leverbook.cli import main

main()
