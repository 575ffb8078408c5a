"""Members of Lightning's classes that Fulmen itself never uses. Each class here lends its members to one of ours."""
