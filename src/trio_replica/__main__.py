from trio_replica_commands import main

if __name__ == "__main__":
    main()
