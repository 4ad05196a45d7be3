from mindformers_ckpt.cli.main import main

main()
