from gpu.server import main

main()
