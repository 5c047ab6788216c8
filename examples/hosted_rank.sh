#!/bin/sh
# One hosted rank, in one gRPC call. Run four with: crossrep launch -n 4 -- examples/hosted_rank.sh
grpcurl -plaintext -format text -d "
  member { group: \"$CROSSREP_GROUP\" world_size: $CROSSREP_WORLD_SIZE rank: $CROSSREP_RANK }
  call {
    sequence: 0
    all_reduce { reduction: REDUCTION_SUM }
    tensor { element_type: ELEMENT_TYPE_S32 ints: $CROSSREP_RANK }
  }
  result_encoding: TENSOR_ENCODING_LISTS
" "${CROSSREP_SERVER#http://}" crossrep.v1.RankService/MakeCall
