# leverbook history -f parameters/history.yaml

# The folder to look under.
path: outputs

# To compare two results, give the number or the folder of each.
# before: "1"
# after: "2"
