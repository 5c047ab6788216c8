// Runs a graph on the cluster, and then acts as one rank of a group. See docs/hosted.md.
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"strconv"
	"strings"

	"google.golang.org/grpc"

	pb "crossrep/v1"
)

const (
	length     = 16 << 20 // 64 MiB of f32
	pieceBytes = 1 << 20
	lists      = pb.TensorEncoding_TENSOR_ENCODING_LISTS
	sum        = pb.Reduction_REDUCTION_SUM
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func runGraph(programs pb.ProgramServiceClient) (sums []uint64) {
	nodes := []*pb.Node{
		{Name: "id", Op: &pb.Node_ReplicaId{ReplicaId: &pb.ReplicaId{}}},
		{Name: "sum", Inputs: []string{"id"}, Op: &pb.Node_AllReduce{AllReduce: &pb.AllReduce{Reduction: sum}}},
	}
	graph := &pb.ExecuteRequest_Graph{Graph: &pb.Graph{Computations: []*pb.Computation{{Nodes: nodes}}}}
	request := &pb.ExecuteRequest{Source: graph, Replicas: 3, ResultEncoding: lists}
	for _, tensor := range must(programs.Execute(context.Background(), request)).Results[0].GetPerDevice().Tensors {
		sums = append(sums, tensor.Uints[0])
	}
	return sums
}

// A small tensor takes one unary call.
func gatherRanks(ranks pb.RankServiceClient, member *pb.Member) []int64 {
	tensor := &pb.Tensor{
		ElementType: pb.ElementType_ELEMENT_TYPE_S32, Dimensions: []int64{1}, Ints: []int64{int64(*member.Rank)},
	}
	call := &pb.Call{Sequence: 0, Op: &pb.Call_AllGather{AllGather: &pb.AllGatherCall{}}, Tensor: tensor}
	request := &pb.MakeCallRequest{Member: member, Call: call, ResultEncoding: lists}
	return must(ranks.MakeCall(context.Background(), request)).Result.Tensor.Ints
}

// A large tensor goes through a session, in pieces.
func sumAndLeave(ranks pb.RankServiceClient, member *pb.Member, data []byte) (total []byte) {
	session := must(ranks.Session(context.Background()))
	send := func(request *pb.SessionRequest) {
		// At io.EOF the server has ended the stream, and the next Recv says why.
		if err := session.Send(request); err != nil && err != io.EOF {
			log.Fatal(err)
		}
	}
	send(&pb.SessionRequest{Kind: &pb.SessionRequest_Open_{Open: &pb.SessionRequest_Open{Member: member, Sequence: 1}}})
	must(session.Recv())

	tensor := &pb.Tensor{ElementType: pb.ElementType_ELEMENT_TYPE_F32, Dimensions: []int64{int64(len(data) / 4)}}
	call := &pb.Call{Sequence: 1, Op: &pb.Call_AllReduce{AllReduce: &pb.AllReduceCall{Reduction: sum}}, Tensor: tensor}
	send(&pb.SessionRequest{Kind: &pb.SessionRequest_Call{Call: call}, More: len(data) > 0})
	for rest := bytes.NewBuffer(data); rest.Len() > 0; {
		piece := rest.Next(pieceBytes)
		send(&pb.SessionRequest{Data: piece, More: rest.Len() > 0})
	}
	for more := true; more; {
		piece := must(session.Recv())
		total, more = append(total, piece.Data...), piece.More
	}

	send(&pb.SessionRequest{Kind: &pb.SessionRequest_Leave_{Leave: &pb.SessionRequest_Leave{}}})
	if _, err := session.Recv(); err != io.EOF {
		log.Fatal(err)
	}
	return total
}

func ramp(factor int) []byte {
	data := make([]byte, 4*length)
	for index := 0; index < length; index++ {
		binary.LittleEndian.PutUint32(data[4*index:], math.Float32bits(float32(index%1021*factor)))
	}
	return data
}

func env(name, fallback string) string {
	if value := os.Getenv(name); value != "" {
		return value
	}
	return fallback
}

func main() {
	server := strings.TrimPrefix(env("CROSSREP_SERVER", "127.0.0.1:7420"), "http://")
	rank, size := must(strconv.Atoi(env("CROSSREP_RANK", "0"))), must(strconv.Atoi(env("CROSSREP_WORLD_SIZE", "1")))
	key, chosen := make([]byte, 16), uint32(rank)
	must(rand.Read(key))
	member := &pb.Member{
		Group: env("CROSSREP_GROUP", "example"), WorldSize: uint32(size), Rank: &chosen, Key: hex.EncodeToString(key),
	}
	connection := must(grpc.Dial(server, grpc.WithInsecure(), grpc.WithNoProxy()))
	defer connection.Close()

	fmt.Println("go: the graph gave", runGraph(pb.NewProgramServiceClient(connection)))
	ranks := pb.NewRankServiceClient(connection)
	fmt.Println("go: rank", rank, "is among", gatherRanks(ranks, member))
	if !bytes.Equal(sumAndLeave(ranks, member, ramp(rank+1)), ramp(size*(size+1)/2)) {
		log.Fatal("the sum is wrong")
	}
	fmt.Println("go: 64 MiB summed over", size, "ranks")
}
