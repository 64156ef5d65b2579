from logprobe.cli import main

main()
