from ov_frontend.cli import main

main()
