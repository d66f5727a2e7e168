# No maps but those that you add, as in +features.mine._target_=my_module.MyMap
{}
