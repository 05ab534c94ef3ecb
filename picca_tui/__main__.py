from picca_tui.cli import main

main()
