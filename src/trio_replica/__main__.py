from _trio_replica_command import main

if __name__ == "__main__":
    main()
