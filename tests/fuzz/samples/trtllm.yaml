moe_config:
  backend: "WIDEEP"
  load_balancer:
    num_slots: 6
    initial_global_assignments:
      0: [0, 1, 2, 3, 0, 2]
      1: [1, 2, 3, 0, 1, 1]
