from keras_caps_cli.main import main

main()
