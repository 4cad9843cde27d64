from torch_impl.cli.app import main

main()
