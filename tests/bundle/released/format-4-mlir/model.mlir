#map = affine_map<(d0) -> (d0)>
#map1 = affine_map<(d0, d1) -> (d0, 0)>
#map2 = affine_map<(d0, d1) -> (d1)>
#map3 = affine_map<(d0, d1) -> (d0, d1)>
#map4 = affine_map<(d0, d1) -> (d0)>
#map5 = affine_map<(d0) -> ()>
#map6 = affine_map<(d0, d1, d2, d3) -> (d0)>
#map7 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map8 = affine_map<(d0, d1, d2) -> (d0)>
#map9 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
#map10 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>
#map11 = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, 0, d4)>
#map12 = affine_map<(d0, d1, d2, d3, d4) -> (d3, d4)>
#map13 = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3, d4)>
#map14 = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d4)>
#map15 = affine_map<(d0, d1, d2) -> (d0, d1, 0)>
#map16 = affine_map<(d0, d1, d2) -> (d2)>
#map17 = affine_map<(d0, d1, d2, d3, d4) -> (d3, 0)>
#map18 = affine_map<(d0, d1, d2) -> (d0, 0, d2)>
#map19 = affine_map<()[s0] -> (s0 * 2)>
#map20 = affine_map<(d0, d1, d2, d3) -> (d1, 0, d3)>
#map21 = affine_map<(d0, d1, d2, d3) -> ()>
#map22 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map23 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
#map24 = affine_map<(d0, d1, d2, d3) -> (d1, d2, 0)>
#map25 = affine_map<(d0, d1, d2) -> (d0, d2)>
module {
  util.global private @"embed_tokens.weight" = #flow.parameter.named<"model"::"embed_tokens.weight"> : tensor<2x1x4x16xi32>
  util.global private @"embed_tokens.weight.scales" = #flow.parameter.named<"model"::"embed_tokens.weight.scales"> : tensor<2x1x16xf16>
  util.global private @"lm_head.weight" = #flow.parameter.named<"model"::"lm_head.weight"> : tensor<2x1x8x16xi32>
  util.global private @"lm_head.weight.scales" = #flow.parameter.named<"model"::"lm_head.weight.scales"> : tensor<2x1x16xf16>
  util.global private @"layers.0.input_layernorm.weight" = #flow.parameter.named<"model"::"layers.0.input_layernorm.weight"> : tensor<32xf32>
  util.global private @"layers.0.self_attn.qkv_proj.weight" = #flow.parameter.named<"model"::"layers.0.self_attn.qkv_proj.weight"> : tensor<4x1x4x16xi32>
  util.global private @"layers.0.self_attn.qkv_proj.weight.scales" = #flow.parameter.named<"model"::"layers.0.self_attn.qkv_proj.weight.scales"> : tensor<4x1x16xf16>
  util.global private @"layers.0.self_attn.o_proj.weight" = #flow.parameter.named<"model"::"layers.0.self_attn.o_proj.weight"> : tensor<2x1x4x16xi32>
  util.global private @"layers.0.self_attn.o_proj.weight.scales" = #flow.parameter.named<"model"::"layers.0.self_attn.o_proj.weight.scales"> : tensor<2x1x16xf16>
  util.global private @"layers.0.self_attn.q_norm.weight" = #flow.parameter.named<"model"::"layers.0.self_attn.q_norm.weight"> : tensor<16xf32>
  util.global private @"layers.0.self_attn.k_norm.weight" = #flow.parameter.named<"model"::"layers.0.self_attn.k_norm.weight"> : tensor<16xf32>
  util.global private @"layers.0.post_attention_layernorm.weight" = #flow.parameter.named<"model"::"layers.0.post_attention_layernorm.weight"> : tensor<32xf32>
  util.global private @"layers.0.mlp.gate_up_proj.weight" = #flow.parameter.named<"model"::"layers.0.mlp.gate_up_proj.weight"> : tensor<4x1x4x16xi32>
  util.global private @"layers.0.mlp.gate_up_proj.weight.scales" = #flow.parameter.named<"model"::"layers.0.mlp.gate_up_proj.weight.scales"> : tensor<4x1x16xf16>
  util.global private @"layers.0.mlp.down_proj.weight" = #flow.parameter.named<"model"::"layers.0.mlp.down_proj.weight"> : tensor<2x1x4x16xi32>
  util.global private @"layers.0.mlp.down_proj.weight.scales" = #flow.parameter.named<"model"::"layers.0.mlp.down_proj.weight.scales"> : tensor<2x1x16xf16>
  util.global private @"norm.weight" = #flow.parameter.named<"model"::"norm.weight"> : tensor<32xf32>
  util.global private @"rope.table" = #flow.parameter.named<"model"::"rope.table"> : tensor<8xf32>
  func.func @step(%ids: tensor<?xi32>, %positions: tensor<?xi32>, %lengths: tensor<?xi32>, %wanted: tensor<?xi32>, %keys.0: tensor<1x1x?x16xf16> {iree.abi.output = 1 : index}, %values.0: tensor<1x1x?x16xf16> {iree.abi.output = 2 : index}, %seen: tensor<?xi32>) -> (tensor<?x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?x32xf32>, tensor<?x32xf32>) {
    %embed_tokens.weight = util.global.load immutable @"embed_tokens.weight" : tensor<2x1x4x16xi32>
    %embed_tokens.weight.scales = util.global.load immutable @"embed_tokens.weight.scales" : tensor<2x1x16xf16>
    %lm_head.weight = util.global.load immutable @"lm_head.weight" : tensor<2x1x8x16xi32>
    %lm_head.weight.scales = util.global.load immutable @"lm_head.weight.scales" : tensor<2x1x16xf16>
    %layers.0.input_layernorm.weight = util.global.load immutable @"layers.0.input_layernorm.weight" : tensor<32xf32>
    %layers.0.self_attn.qkv_proj.weight = util.global.load immutable @"layers.0.self_attn.qkv_proj.weight" : tensor<4x1x4x16xi32>
    %layers.0.self_attn.qkv_proj.weight.scales = util.global.load immutable @"layers.0.self_attn.qkv_proj.weight.scales" : tensor<4x1x16xf16>
    %layers.0.self_attn.o_proj.weight = util.global.load immutable @"layers.0.self_attn.o_proj.weight" : tensor<2x1x4x16xi32>
    %layers.0.self_attn.o_proj.weight.scales = util.global.load immutable @"layers.0.self_attn.o_proj.weight.scales" : tensor<2x1x16xf16>
    %layers.0.self_attn.q_norm.weight = util.global.load immutable @"layers.0.self_attn.q_norm.weight" : tensor<16xf32>
    %layers.0.self_attn.k_norm.weight = util.global.load immutable @"layers.0.self_attn.k_norm.weight" : tensor<16xf32>
    %layers.0.post_attention_layernorm.weight = util.global.load immutable @"layers.0.post_attention_layernorm.weight" : tensor<32xf32>
    %layers.0.mlp.gate_up_proj.weight = util.global.load immutable @"layers.0.mlp.gate_up_proj.weight" : tensor<4x1x4x16xi32>
    %layers.0.mlp.gate_up_proj.weight.scales = util.global.load immutable @"layers.0.mlp.gate_up_proj.weight.scales" : tensor<4x1x16xf16>
    %layers.0.mlp.down_proj.weight = util.global.load immutable @"layers.0.mlp.down_proj.weight" : tensor<2x1x4x16xi32>
    %layers.0.mlp.down_proj.weight.scales = util.global.load immutable @"layers.0.mlp.down_proj.weight.scales" : tensor<2x1x16xf16>
    %norm.weight = util.global.load immutable @"norm.weight" : tensor<32xf32>
    %rope.table = util.global.load immutable @"rope.table" : tensor<8xf32>
    %logits, %keys.0.next, %values.0.next, %residual.0, %residual.1 = func.call @step_body(%ids, %positions, %lengths, %wanted, %keys.0, %values.0, %seen, %embed_tokens.weight, %embed_tokens.weight.scales, %lm_head.weight, %lm_head.weight.scales, %layers.0.input_layernorm.weight, %layers.0.self_attn.qkv_proj.weight, %layers.0.self_attn.qkv_proj.weight.scales, %layers.0.self_attn.o_proj.weight, %layers.0.self_attn.o_proj.weight.scales, %layers.0.self_attn.q_norm.weight, %layers.0.self_attn.k_norm.weight, %layers.0.post_attention_layernorm.weight, %layers.0.mlp.gate_up_proj.weight, %layers.0.mlp.gate_up_proj.weight.scales, %layers.0.mlp.down_proj.weight, %layers.0.mlp.down_proj.weight.scales, %norm.weight, %rope.table) : (tensor<?xi32>, tensor<?xi32>, tensor<?xi32>, tensor<?xi32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?xi32>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>, tensor<2x1x8x16xi32>, tensor<2x1x16xf16>, tensor<32xf32>, tensor<4x1x4x16xi32>, tensor<4x1x16xf16>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>, tensor<16xf32>, tensor<16xf32>, tensor<32xf32>, tensor<4x1x4x16xi32>, tensor<4x1x16xf16>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>, tensor<32xf32>, tensor<8xf32>) -> (tensor<?x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?x32xf32>, tensor<?x32xf32>)
    return %logits, %keys.0.next, %values.0.next, %residual.0, %residual.1 : tensor<?x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?x32xf32>, tensor<?x32xf32>
  }
  func.func @decode(%ids: tensor<1xi32>, %positions: tensor<1xi32>, %lengths: tensor<1xi32>, %wanted: tensor<1xi32>, %keys.0: tensor<1x1x?x16xf16> {iree.abi.output = 1 : index}, %values.0: tensor<1x1x?x16xf16> {iree.abi.output = 2 : index}, %seen: tensor<?xi32>) -> (tensor<1x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<1x32xf32>, tensor<1x32xf32>) {
    %embed_tokens.weight = util.global.load immutable @"embed_tokens.weight" : tensor<2x1x4x16xi32>
    %embed_tokens.weight.scales = util.global.load immutable @"embed_tokens.weight.scales" : tensor<2x1x16xf16>
    %lm_head.weight = util.global.load immutable @"lm_head.weight" : tensor<2x1x8x16xi32>
    %lm_head.weight.scales = util.global.load immutable @"lm_head.weight.scales" : tensor<2x1x16xf16>
    %layers.0.input_layernorm.weight = util.global.load immutable @"layers.0.input_layernorm.weight" : tensor<32xf32>
    %layers.0.self_attn.qkv_proj.weight = util.global.load immutable @"layers.0.self_attn.qkv_proj.weight" : tensor<4x1x4x16xi32>
    %layers.0.self_attn.qkv_proj.weight.scales = util.global.load immutable @"layers.0.self_attn.qkv_proj.weight.scales" : tensor<4x1x16xf16>
    %layers.0.self_attn.o_proj.weight = util.global.load immutable @"layers.0.self_attn.o_proj.weight" : tensor<2x1x4x16xi32>
    %layers.0.self_attn.o_proj.weight.scales = util.global.load immutable @"layers.0.self_attn.o_proj.weight.scales" : tensor<2x1x16xf16>
    %layers.0.self_attn.q_norm.weight = util.global.load immutable @"layers.0.self_attn.q_norm.weight" : tensor<16xf32>
    %layers.0.self_attn.k_norm.weight = util.global.load immutable @"layers.0.self_attn.k_norm.weight" : tensor<16xf32>
    %layers.0.post_attention_layernorm.weight = util.global.load immutable @"layers.0.post_attention_layernorm.weight" : tensor<32xf32>
    %layers.0.mlp.gate_up_proj.weight = util.global.load immutable @"layers.0.mlp.gate_up_proj.weight" : tensor<4x1x4x16xi32>
    %layers.0.mlp.gate_up_proj.weight.scales = util.global.load immutable @"layers.0.mlp.gate_up_proj.weight.scales" : tensor<4x1x16xf16>
    %layers.0.mlp.down_proj.weight = util.global.load immutable @"layers.0.mlp.down_proj.weight" : tensor<2x1x4x16xi32>
    %layers.0.mlp.down_proj.weight.scales = util.global.load immutable @"layers.0.mlp.down_proj.weight.scales" : tensor<2x1x16xf16>
    %norm.weight = util.global.load immutable @"norm.weight" : tensor<32xf32>
    %rope.table = util.global.load immutable @"rope.table" : tensor<8xf32>
    %logits, %keys.0.next, %values.0.next, %residual.0, %residual.1 = func.call @decode_body(%ids, %positions, %lengths, %wanted, %keys.0, %values.0, %seen, %embed_tokens.weight, %embed_tokens.weight.scales, %lm_head.weight, %lm_head.weight.scales, %layers.0.input_layernorm.weight, %layers.0.self_attn.qkv_proj.weight, %layers.0.self_attn.qkv_proj.weight.scales, %layers.0.self_attn.o_proj.weight, %layers.0.self_attn.o_proj.weight.scales, %layers.0.self_attn.q_norm.weight, %layers.0.self_attn.k_norm.weight, %layers.0.post_attention_layernorm.weight, %layers.0.mlp.gate_up_proj.weight, %layers.0.mlp.gate_up_proj.weight.scales, %layers.0.mlp.down_proj.weight, %layers.0.mlp.down_proj.weight.scales, %norm.weight, %rope.table) : (tensor<1xi32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?xi32>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>, tensor<2x1x8x16xi32>, tensor<2x1x16xf16>, tensor<32xf32>, tensor<4x1x4x16xi32>, tensor<4x1x16xf16>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>, tensor<16xf32>, tensor<16xf32>, tensor<32xf32>, tensor<4x1x4x16xi32>, tensor<4x1x16xf16>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>, tensor<32xf32>, tensor<8xf32>) -> (tensor<1x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<1x32xf32>, tensor<1x32xf32>)
    return %logits, %keys.0.next, %values.0.next, %residual.0, %residual.1 : tensor<1x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<1x32xf32>, tensor<1x32xf32>
  }
  func.func private @step_body(%arg0: tensor<?xi32>, %arg1: tensor<?xi32>, %arg2: tensor<?xi32>, %arg3: tensor<?xi32>, %arg4: tensor<1x1x?x16xf16>, %arg5: tensor<1x1x?x16xf16>, %arg6: tensor<?xi32>, %arg7: tensor<2x1x4x16xi32>, %arg8: tensor<2x1x16xf16>, %arg9: tensor<2x1x8x16xi32>, %arg10: tensor<2x1x16xf16>, %arg11: tensor<32xf32>, %arg12: tensor<4x1x4x16xi32>, %arg13: tensor<4x1x16xf16>, %arg14: tensor<2x1x4x16xi32>, %arg15: tensor<2x1x16xf16>, %arg16: tensor<16xf32>, %arg17: tensor<16xf32>, %arg18: tensor<32xf32>, %arg19: tensor<4x1x4x16xi32>, %arg20: tensor<4x1x16xf16>, %arg21: tensor<2x1x4x16xi32>, %arg22: tensor<2x1x16xf16>, %arg23: tensor<32xf32>, %arg24: tensor<8xf32>) -> (tensor<?x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?x32xf32>, tensor<?x32xf32>) {
    %c0 = arith.constant 0 : index
    %dim = tensor.dim %arg0, %c0 : tensor<?xi32>
    %0 = tensor.empty(%dim) : tensor<?xi64>
    %1 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg0 : tensor<?xi32>) outs(%0 : tensor<?xi64>) {
    ^bb0(%in: i32, %out: i64):
      %42 = arith.extsi %in : i32 to i64
      linalg.yield %42 : i64
    } -> tensor<?xi64>
    %dim_0 = tensor.dim %arg1, %c0 : tensor<?xi32>
    %2 = tensor.empty(%dim_0) : tensor<?xi64>
    %3 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg1 : tensor<?xi32>) outs(%2 : tensor<?xi64>) {
    ^bb0(%in: i32, %out: i64):
      %42 = arith.extsi %in : i32 to i64
      linalg.yield %42 : i64
    } -> tensor<?xi64>
    %dim_1 = tensor.dim %arg3, %c0 : tensor<?xi32>
    %4 = tensor.empty(%dim_1) : tensor<?xi64>
    %5 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg3 : tensor<?xi32>) outs(%4 : tensor<?xi64>) {
    ^bb0(%in: i32, %out: i64):
      %42 = arith.extsi %in : i32 to i64
      linalg.yield %42 : i64
    } -> tensor<?xi64>
    %dim_2 = tensor.dim %arg6, %c0 : tensor<?xi32>
    %6 = tensor.empty(%dim_2) : tensor<?xi64>
    %7 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg6 : tensor<?xi32>) outs(%6 : tensor<?xi64>) {
    ^bb0(%in: i32, %out: i64):
      %42 = arith.extsi %in : i32 to i64
      linalg.yield %42 : i64
    } -> tensor<?xi64>
    %8 = call @embedding_0(%1, %arg7, %arg8) : (tensor<?xi64>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>) -> tensor<?x32xf32>
    %9 = tensor.empty(%dim_0) : tensor<?xf32>
    %10 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%3 : tensor<?xi64>) outs(%9 : tensor<?xf32>) {
    ^bb0(%in: i64, %out: f32):
      %42 = arith.sitofp %in : i64 to f32
      linalg.yield %42 : f32
    } -> tensor<?xf32>
    %expanded = tensor.expand_shape %10 [[0, 1]] output_shape [%dim_0, 1] : tensor<?xf32> into tensor<?x1xf32>
    %11 = tensor.empty(%dim_0) : tensor<?x8xf32>
    %12 = linalg.generic {indexing_maps = [#map1, #map2, #map3], iterator_types = ["parallel", "parallel"]} ins(%expanded, %arg24 : tensor<?x1xf32>, tensor<8xf32>) outs(%11 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %42 = arith.mulf %in, %in_3 : f32
      linalg.yield %42 : f32
    } -> tensor<?x8xf32>
    %13 = call @cosine_0(%12) : (tensor<?x8xf32>) -> tensor<?x8xf32>
    %14 = call @sine_0(%12) : (tensor<?x8xf32>) -> tensor<?x8xf32>
    %15 = call @rms_norm_0(%8, %arg11) : (tensor<?x32xf32>, tensor<32xf32>) -> tensor<?x32xf32>
    %16 = call @linear_0(%15, %arg12, %arg13) : (tensor<?x32xf32>, tensor<4x1x4x16xi32>, tensor<4x1x16xf16>) -> tensor<?x64xf32>
    %17 = call @columns_0(%16) : (tensor<?x64xf32>) -> tensor<?x32xf32>
    %18 = call @columns_1(%16) : (tensor<?x64xf32>) -> tensor<?x16xf32>
    %19 = call @columns_2(%16) : (tensor<?x64xf32>) -> tensor<?x16xf32>
    %20 = call @rms_norm_1(%18, %arg17) : (tensor<?x16xf32>, tensor<16xf32>) -> tensor<?x16xf32>
    %21 = call @rotary_0(%20, %13, %14) : (tensor<?x16xf32>, tensor<?x8xf32>, tensor<?x8xf32>) -> tensor<?x16xf32>
    %22:2 = call @store_kv_0(%21, %19, %arg4, %arg5, %7) : (tensor<?x16xf32>, tensor<?x16xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?xi64>) -> (tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>)
    %23 = tensor.empty(%dim_1) : tensor<?x32xf32>
    %24 = linalg.generic {indexing_maps = [#map4, #map3], iterator_types = ["parallel", "parallel"]} ins(%5 : tensor<?xi64>) outs(%23 : tensor<?x32xf32>) {
    ^bb0(%in: i64, %out: f32):
      %42 = arith.index_cast %in : i64 to index
      %43 = linalg.index 1 : index
      %extracted = tensor.extract %17[%42, %43] : tensor<?x32xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x32xf32>
    %25 = call @rms_norm_2(%24, %arg16) : (tensor<?x32xf32>, tensor<16xf32>) -> tensor<?x32xf32>
    %26 = tensor.empty(%dim_1) : tensor<?x8xf32>
    %27 = linalg.generic {indexing_maps = [#map4, #map3], iterator_types = ["parallel", "parallel"]} ins(%5 : tensor<?xi64>) outs(%26 : tensor<?x8xf32>) {
    ^bb0(%in: i64, %out: f32):
      %42 = arith.index_cast %in : i64 to index
      %43 = linalg.index 1 : index
      %extracted = tensor.extract %13[%42, %43] : tensor<?x8xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x8xf32>
    %28 = linalg.generic {indexing_maps = [#map4, #map3], iterator_types = ["parallel", "parallel"]} ins(%5 : tensor<?xi64>) outs(%26 : tensor<?x8xf32>) {
    ^bb0(%in: i64, %out: f32):
      %42 = arith.index_cast %in : i64 to index
      %43 = linalg.index 1 : index
      %extracted = tensor.extract %14[%42, %43] : tensor<?x8xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x8xf32>
    %29 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%5 : tensor<?xi64>) outs(%4 : tensor<?xi64>) {
    ^bb0(%in: i64, %out: i64):
      %42 = arith.index_cast %in : i64 to index
      %extracted = tensor.extract %3[%42] : tensor<?xi64>
      linalg.yield %extracted : i64
    } -> tensor<?xi64>
    %30 = call @rotary_1(%25, %27, %28) : (tensor<?x32xf32>, tensor<?x8xf32>, tensor<?x8xf32>) -> tensor<?x32xf32>
    %31 = call @attention_0(%30, %22#0, %22#1, %7, %29) : (tensor<?x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?xi64>, tensor<?xi64>) -> tensor<?x32xf32>
    %32 = call @linear_1(%31, %arg14, %arg15) : (tensor<?x32xf32>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>) -> tensor<?x32xf32>
    %33 = linalg.generic {indexing_maps = [#map4, #map3], iterator_types = ["parallel", "parallel"]} ins(%5 : tensor<?xi64>) outs(%23 : tensor<?x32xf32>) {
    ^bb0(%in: i64, %out: f32):
      %42 = arith.index_cast %in : i64 to index
      %43 = linalg.index 1 : index
      %extracted = tensor.extract %8[%42, %43] : tensor<?x32xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x32xf32>
    %34 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%33, %32 : tensor<?x32xf32>, tensor<?x32xf32>) outs(%23 : tensor<?x32xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %42 = arith.addf %in, %in_3 : f32
      linalg.yield %42 : f32
    } -> tensor<?x32xf32>
    %35 = call @rms_norm_3(%34, %arg18) : (tensor<?x32xf32>, tensor<32xf32>) -> tensor<?x32xf32>
    %36 = call @linear_2(%35, %arg19, %arg20) : (tensor<?x32xf32>, tensor<4x1x4x16xi32>, tensor<4x1x16xf16>) -> tensor<?x64xf32>
    %37 = call @gate_0(%36) : (tensor<?x64xf32>) -> tensor<?x32xf32>
    %38 = call @linear_1(%37, %arg21, %arg22) : (tensor<?x32xf32>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>) -> tensor<?x32xf32>
    %39 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%34, %38 : tensor<?x32xf32>, tensor<?x32xf32>) outs(%23 : tensor<?x32xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %42 = arith.addf %in, %in_3 : f32
      linalg.yield %42 : f32
    } -> tensor<?x32xf32>
    %40 = call @rms_norm_3(%39, %arg23) : (tensor<?x32xf32>, tensor<32xf32>) -> tensor<?x32xf32>
    %41 = call @linear_3(%40, %arg9, %arg10) : (tensor<?x32xf32>, tensor<2x1x8x16xi32>, tensor<2x1x16xf16>) -> tensor<?x32xf32>
    return %41, %22#0, %22#1, %8, %39 : tensor<?x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?x32xf32>, tensor<?x32xf32>
  }
  func.func private @decode_body(%arg0: tensor<1xi32>, %arg1: tensor<1xi32>, %arg2: tensor<1xi32>, %arg3: tensor<1xi32>, %arg4: tensor<1x1x?x16xf16>, %arg5: tensor<1x1x?x16xf16>, %arg6: tensor<?xi32>, %arg7: tensor<2x1x4x16xi32>, %arg8: tensor<2x1x16xf16>, %arg9: tensor<2x1x8x16xi32>, %arg10: tensor<2x1x16xf16>, %arg11: tensor<32xf32>, %arg12: tensor<4x1x4x16xi32>, %arg13: tensor<4x1x16xf16>, %arg14: tensor<2x1x4x16xi32>, %arg15: tensor<2x1x16xf16>, %arg16: tensor<16xf32>, %arg17: tensor<16xf32>, %arg18: tensor<32xf32>, %arg19: tensor<4x1x4x16xi32>, %arg20: tensor<4x1x16xf16>, %arg21: tensor<2x1x4x16xi32>, %arg22: tensor<2x1x16xf16>, %arg23: tensor<32xf32>, %arg24: tensor<8xf32>) -> (tensor<1x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<1x32xf32>, tensor<1x32xf32>) {
    %c0 = arith.constant 0 : index
    %0 = tensor.empty() : tensor<1xi64>
    %1 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg0 : tensor<1xi32>) outs(%0 : tensor<1xi64>) {
    ^bb0(%in: i32, %out: i64):
      %33 = arith.extsi %in : i32 to i64
      linalg.yield %33 : i64
    } -> tensor<1xi64>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg1 : tensor<1xi32>) outs(%0 : tensor<1xi64>) {
    ^bb0(%in: i32, %out: i64):
      %33 = arith.extsi %in : i32 to i64
      linalg.yield %33 : i64
    } -> tensor<1xi64>
    %dim = tensor.dim %arg6, %c0 : tensor<?xi32>
    %3 = tensor.empty(%dim) : tensor<?xi64>
    %4 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg6 : tensor<?xi32>) outs(%3 : tensor<?xi64>) {
    ^bb0(%in: i32, %out: i64):
      %33 = arith.extsi %in : i32 to i64
      linalg.yield %33 : i64
    } -> tensor<?xi64>
    %5 = call @embedding_1(%1, %arg7, %arg8) : (tensor<1xi64>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>) -> tensor<1x32xf32>
    %6 = tensor.empty() : tensor<1xf32>
    %7 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%2 : tensor<1xi64>) outs(%6 : tensor<1xf32>) {
    ^bb0(%in: i64, %out: f32):
      %33 = arith.sitofp %in : i64 to f32
      linalg.yield %33 : f32
    } -> tensor<1xf32>
    %expanded = tensor.expand_shape %7 [[0, 1]] output_shape [1, 1] : tensor<1xf32> into tensor<1x1xf32>
    %8 = tensor.empty() : tensor<1x8xf32>
    %9 = linalg.generic {indexing_maps = [#map1, #map2, #map3], iterator_types = ["parallel", "parallel"]} ins(%expanded, %arg24 : tensor<1x1xf32>, tensor<8xf32>) outs(%8 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %in_0: f32, %out: f32):
      %33 = arith.mulf %in, %in_0 : f32
      linalg.yield %33 : f32
    } -> tensor<1x8xf32>
    %10 = call @cosine_1(%9) : (tensor<1x8xf32>) -> tensor<1x8xf32>
    %11 = call @sine_1(%9) : (tensor<1x8xf32>) -> tensor<1x8xf32>
    %12 = call @rms_norm_4(%5, %arg11) : (tensor<1x32xf32>, tensor<32xf32>) -> tensor<1x32xf32>
    %13 = call @linear_4(%12, %arg12, %arg13) : (tensor<1x32xf32>, tensor<4x1x4x16xi32>, tensor<4x1x16xf16>) -> tensor<1x64xf32>
    %14 = call @columns_3(%13) : (tensor<1x64xf32>) -> tensor<1x32xf32>
    %15 = call @columns_4(%13) : (tensor<1x64xf32>) -> tensor<1x16xf32>
    %16 = call @columns_5(%13) : (tensor<1x64xf32>) -> tensor<1x16xf32>
    %17 = call @rms_norm_5(%15, %arg17) : (tensor<1x16xf32>, tensor<16xf32>) -> tensor<1x16xf32>
    %18 = call @rotary_2(%17, %10, %11) : (tensor<1x16xf32>, tensor<1x8xf32>, tensor<1x8xf32>) -> tensor<1x16xf32>
    %19:2 = call @store_kv_1(%18, %16, %arg4, %arg5, %4) : (tensor<1x16xf32>, tensor<1x16xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?xi64>) -> (tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>)
    %20 = call @rms_norm_6(%14, %arg16) : (tensor<1x32xf32>, tensor<16xf32>) -> tensor<1x32xf32>
    %21 = call @rotary_3(%20, %10, %11) : (tensor<1x32xf32>, tensor<1x8xf32>, tensor<1x8xf32>) -> tensor<1x32xf32>
    %22 = call @attention_1(%21, %19#0, %19#1, %4, %2) : (tensor<1x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<?xi64>, tensor<1xi64>) -> tensor<1x32xf32>
    %23 = call @linear_5(%22, %arg14, %arg15) : (tensor<1x32xf32>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>) -> tensor<1x32xf32>
    %24 = tensor.empty() : tensor<1x32xf32>
    %25 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%5, %23 : tensor<1x32xf32>, tensor<1x32xf32>) outs(%24 : tensor<1x32xf32>) {
    ^bb0(%in: f32, %in_0: f32, %out: f32):
      %33 = arith.addf %in, %in_0 : f32
      linalg.yield %33 : f32
    } -> tensor<1x32xf32>
    %26 = call @rms_norm_4(%25, %arg18) : (tensor<1x32xf32>, tensor<32xf32>) -> tensor<1x32xf32>
    %27 = call @linear_4(%26, %arg19, %arg20) : (tensor<1x32xf32>, tensor<4x1x4x16xi32>, tensor<4x1x16xf16>) -> tensor<1x64xf32>
    %28 = call @gate_1(%27) : (tensor<1x64xf32>) -> tensor<1x32xf32>
    %29 = call @linear_5(%28, %arg21, %arg22) : (tensor<1x32xf32>, tensor<2x1x4x16xi32>, tensor<2x1x16xf16>) -> tensor<1x32xf32>
    %30 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%25, %29 : tensor<1x32xf32>, tensor<1x32xf32>) outs(%24 : tensor<1x32xf32>) {
    ^bb0(%in: f32, %in_0: f32, %out: f32):
      %33 = arith.addf %in, %in_0 : f32
      linalg.yield %33 : f32
    } -> tensor<1x32xf32>
    %31 = call @rms_norm_4(%30, %arg23) : (tensor<1x32xf32>, tensor<32xf32>) -> tensor<1x32xf32>
    %32 = call @linear_6(%31, %arg9, %arg10) : (tensor<1x32xf32>, tensor<2x1x8x16xi32>, tensor<2x1x16xf16>) -> tensor<1x32xf32>
    return %32, %19#0, %19#1, %5, %30 : tensor<1x32xf32>, tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>, tensor<1x32xf32>, tensor<1x32xf32>
  }
  func.func private @embedding_0(%arg0: tensor<?xi64>, %arg1: tensor<2x1x4x16xi32>, %arg2: tensor<2x1x16xf16>) -> tensor<?x32xf32> {
    %c0 = arith.constant 0 : index
    %c16 = arith.constant 16 : index
    %c0_i32 = arith.constant 0 : i32
    %cst = arith.constant 0.000000e+00 : f16
    %c4_i32 = arith.constant 4 : i32
    %c15_i32 = arith.constant 15 : i32
    %c8_i32 = arith.constant 8 : i32
    %c15_i64 = arith.constant 15 : i64
    %c0_i64 = arith.constant 0 : i64
    %cst_0 = arith.constant dense<16> : tensor<i64>
    %cst_1 = arith.constant dense<[[0], [1], [2], [3], [4], [5], [6], [7]]> : tensor<8x1xi32>
    %dim = tensor.dim %arg0, %c0 : tensor<?xi64>
    %0 = tensor.empty(%dim) : tensor<?xi64>
    %1 = linalg.generic {indexing_maps = [#map, #map5, #map], iterator_types = ["parallel"]} ins(%arg0, %cst_0 : tensor<?xi64>, tensor<i64>) outs(%0 : tensor<?xi64>) {
    ^bb0(%in: i64, %in_3: i64, %out: i64):
      %28 = arith.divsi %in, %in_3 : i64
      linalg.yield %28 : i64
    } -> tensor<?xi64>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg0 : tensor<?xi64>) outs(%0 : tensor<?xi64>) {
    ^bb0(%in: i64, %out: i64):
      %28 = arith.andi %in, %c15_i64 : i64
      linalg.yield %28 : i64
    } -> tensor<?xi64>
    %3 = tensor.empty(%dim) : tensor<?x1x4x16xi32>
    %4 = linalg.generic {indexing_maps = [#map6, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%1 : tensor<?xi64>) outs(%3 : tensor<?x1x4x16xi32>) {
    ^bb0(%in: i64, %out: i32):
      %28 = arith.index_cast %in : i64 to index
      %29 = linalg.index 2 : index
      %30 = linalg.index 3 : index
      %extracted = tensor.extract %arg1[%28, %c0, %29, %30] : tensor<2x1x4x16xi32>
      linalg.yield %extracted : i32
    } -> tensor<?x1x4x16xi32>
    %5 = tensor.empty(%dim) : tensor<?x1x16xf16>
    %6 = linalg.generic {indexing_maps = [#map8, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%1 : tensor<?xi64>) outs(%5 : tensor<?x1x16xf16>) {
    ^bb0(%in: i64, %out: f16):
      %28 = arith.index_cast %in : i64 to index
      %29 = linalg.index 2 : index
      %extracted = tensor.extract %arg2[%28, %c0, %29] : tensor<2x1x16xf16>
      linalg.yield %extracted : f16
    } -> tensor<?x1x16xf16>
    %7 = tensor.empty(%dim) : tensor<?x1x4x1xi64>
    %expanded = tensor.expand_shape %2 [[0, 1, 2]] output_shape [%dim, 1, 1] : tensor<?xi64> into tensor<?x1x1xi64>
    %8 = linalg.generic {indexing_maps = [#map10, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded : tensor<?x1x1xi64>) outs(%7 : tensor<?x1x4x1xi64>) {
    ^bb0(%in: i64, %out: i64):
      linalg.yield %in : i64
    } -> tensor<?x1x4x1xi64>
    %9 = tensor.empty(%dim) : tensor<?x1x4x1xi32>
    %10 = linalg.fill ins(%c0_i32 : i32) outs(%9 : tensor<?x1x4x1xi32>) -> tensor<?x1x4x1xi32>
    %11 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8 : tensor<?x1x4x1xi64>) outs(%10 : tensor<?x1x4x1xi32>) {
    ^bb0(%in: i64, %out: i32):
      %28 = linalg.index 0 : index
      %29 = linalg.index 2 : index
      %30 = arith.index_cast %in : i64 to index
      %31 = arith.cmpi slt, %30, %c16 : index
      cf.assert %31, "index must be smaller than dim size"
      %32 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %32, "index must be larger or equal to 0"
      %extracted = tensor.extract %4[%28, %c0, %29, %30] : tensor<?x1x4x16xi32>
      linalg.yield %extracted : i32
    } -> tensor<?x1x4x1xi32>
    %12 = tensor.empty(%dim) : tensor<?x1x1xf16>
    %13 = linalg.fill ins(%cst : f16) outs(%12 : tensor<?x1x1xf16>) -> tensor<?x1x1xf16>
    %14 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded : tensor<?x1x1xi64>) outs(%13 : tensor<?x1x1xf16>) {
    ^bb0(%in: i64, %out: f16):
      %28 = linalg.index 0 : index
      %29 = arith.index_cast %in : i64 to index
      %30 = arith.cmpi slt, %29, %c16 : index
      cf.assert %30, "index must be smaller than dim size"
      %31 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %31, "index must be larger or equal to 0"
      %extracted = tensor.extract %6[%28, %c0, %29] : tensor<?x1x16xf16>
      linalg.yield %extracted : f16
    } -> tensor<?x1x1xf16>
    %expanded_2 = tensor.expand_shape %11 [[0], [1], [2], [3, 4]] output_shape [%dim, 1, 4, 1, 1] : tensor<?x1x4x1xi32> into tensor<?x1x4x1x1xi32>
    %15 = tensor.empty() : tensor<8x1xi32>
    %16 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%cst_1 : tensor<8x1xi32>) outs(%15 : tensor<8x1xi32>) {
    ^bb0(%in: i32, %out: i32):
      %28 = arith.muli %in, %c4_i32 : i32
      linalg.yield %28 : i32
    } -> tensor<8x1xi32>
    %17 = tensor.empty(%dim) : tensor<?x1x4x8x1xi32>
    %18 = linalg.generic {indexing_maps = [#map11, #map12, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%expanded_2, %16 : tensor<?x1x4x1x1xi32>, tensor<8x1xi32>) outs(%17 : tensor<?x1x4x8x1xi32>) {
    ^bb0(%in: i32, %in_3: i32, %out: i32):
      %28 = arith.shrsi %in, %in_3 : i32
      linalg.yield %28 : i32
    } -> tensor<?x1x4x8x1xi32>
    %19 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%18 : tensor<?x1x4x8x1xi32>) outs(%17 : tensor<?x1x4x8x1xi32>) {
    ^bb0(%in: i32, %out: i32):
      %28 = arith.andi %in, %c15_i32 : i32
      linalg.yield %28 : i32
    } -> tensor<?x1x4x8x1xi32>
    %20 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%19 : tensor<?x1x4x8x1xi32>) outs(%17 : tensor<?x1x4x8x1xi32>) {
    ^bb0(%in: i32, %out: i32):
      %28 = arith.subi %in, %c8_i32 : i32
      linalg.yield %28 : i32
    } -> tensor<?x1x4x8x1xi32>
    %21 = tensor.empty(%dim) : tensor<?x1x4x8x1xf32>
    %22 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%20 : tensor<?x1x4x8x1xi32>) outs(%21 : tensor<?x1x4x8x1xf32>) {
    ^bb0(%in: i32, %out: f32):
      %28 = arith.sitofp %in : i32 to f32
      linalg.yield %28 : f32
    } -> tensor<?x1x4x8x1xf32>
    %23 = tensor.empty(%dim) : tensor<?x1x4x8x1xf16>
    %24 = linalg.generic {indexing_maps = [#map14, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%14 : tensor<?x1x1xf16>) outs(%23 : tensor<?x1x4x8x1xf16>) {
    ^bb0(%in: f16, %out: f16):
      linalg.yield %in : f16
    } -> tensor<?x1x4x8x1xf16>
    %25 = tensor.empty(%dim) : tensor<?x1x4x8x1xf32>
    %26 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%24 : tensor<?x1x4x8x1xf16>) outs(%25 : tensor<?x1x4x8x1xf32>) {
    ^bb0(%in: f16, %out: f32):
      %28 = arith.extf %in : f16 to f32
      linalg.yield %28 : f32
    } -> tensor<?x1x4x8x1xf32>
    %27 = linalg.generic {indexing_maps = [#map13, #map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%22, %26 : tensor<?x1x4x8x1xf32>, tensor<?x1x4x8x1xf32>) outs(%21 : tensor<?x1x4x8x1xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %28 = arith.mulf %in, %in_3 : f32
      linalg.yield %28 : f32
    } -> tensor<?x1x4x8x1xf32>
    %collapsed = tensor.collapse_shape %27 [[0], [1, 2, 3, 4]] : tensor<?x1x4x8x1xf32> into tensor<?x32xf32>
    return %collapsed : tensor<?x32xf32>
  }
  func.func private @cosine_0(%arg0: tensor<?x8xf32>) -> tensor<?x8xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.001935307179586232 : f64
    %cst_0 = arith.constant 0.15915494309189535 : f64
    %cst_1 = arith.constant 6.281250e+00 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x8xf32>
    %0 = tensor.empty(%dim) : tensor<?x8xf32>
    %1 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.truncf %cst_0 : f64 to f32
      %9 = arith.mulf %in, %8 : f32
      linalg.yield %9 : f32
    } -> tensor<?x8xf32>
    %2 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%1 : tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = math.floor %in : f32
      linalg.yield %8 : f32
    } -> tensor<?x8xf32>
    %3 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%2 : tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.mulf %in, %cst_1 : f32
      linalg.yield %8 : f32
    } -> tensor<?x8xf32>
    %4 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%arg0, %3 : tensor<?x8xf32>, tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %8 = arith.subf %in, %in_2 : f32
      linalg.yield %8 : f32
    } -> tensor<?x8xf32>
    %5 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%2 : tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.truncf %cst : f64 to f32
      %9 = arith.mulf %in, %8 : f32
      linalg.yield %9 : f32
    } -> tensor<?x8xf32>
    %6 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%4, %5 : tensor<?x8xf32>, tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %8 = arith.subf %in, %in_2 : f32
      linalg.yield %8 : f32
    } -> tensor<?x8xf32>
    %7 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%6 : tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = math.cos %in : f32
      linalg.yield %8 : f32
    } -> tensor<?x8xf32>
    return %7 : tensor<?x8xf32>
  }
  func.func private @sine_0(%arg0: tensor<?x8xf32>) -> tensor<?x8xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.001935307179586232 : f64
    %cst_0 = arith.constant 0.15915494309189535 : f64
    %cst_1 = arith.constant 6.281250e+00 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x8xf32>
    %0 = tensor.empty(%dim) : tensor<?x8xf32>
    %1 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.truncf %cst_0 : f64 to f32
      %9 = arith.mulf %in, %8 : f32
      linalg.yield %9 : f32
    } -> tensor<?x8xf32>
    %2 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%1 : tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = math.floor %in : f32
      linalg.yield %8 : f32
    } -> tensor<?x8xf32>
    %3 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%2 : tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.mulf %in, %cst_1 : f32
      linalg.yield %8 : f32
    } -> tensor<?x8xf32>
    %4 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%arg0, %3 : tensor<?x8xf32>, tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %8 = arith.subf %in, %in_2 : f32
      linalg.yield %8 : f32
    } -> tensor<?x8xf32>
    %5 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%2 : tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.truncf %cst : f64 to f32
      %9 = arith.mulf %in, %8 : f32
      linalg.yield %9 : f32
    } -> tensor<?x8xf32>
    %6 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%4, %5 : tensor<?x8xf32>, tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %8 = arith.subf %in, %in_2 : f32
      linalg.yield %8 : f32
    } -> tensor<?x8xf32>
    %7 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%6 : tensor<?x8xf32>) outs(%0 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = math.sin %in : f32
      linalg.yield %8 : f32
    } -> tensor<?x8xf32>
    return %7 : tensor<?x8xf32>
  }
  func.func private @rms_norm_0(%arg0: tensor<?x32xf32>, %arg1: tensor<32xf32>) -> tensor<?x32xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 9.9999999999999995E-7 : f64
    %cst_1 = arith.constant 3.200000e+01 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x32xf32>
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [%dim, 1, 32] : tensor<?x32xf32> into tensor<?x1x32xf32>
    %0 = tensor.empty(%dim) : tensor<?x1x32xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %expanded : tensor<?x1x32xf32>, tensor<?x1x32xf32>) outs(%0 : tensor<?x1x32xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x32xf32>
    %2 = tensor.empty(%dim) : tensor<?x1x1xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<?x1x1xf32>) -> tensor<?x1x1xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map15], iterator_types = ["parallel", "parallel", "reduction"]} ins(%1 : tensor<?x1x32xf32>) outs(%3 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.addf %in, %out : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x1xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4 : tensor<?x1x1xf32>) outs(%2 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.divf %in, %cst_1 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x1xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%5 : tensor<?x1x1xf32>) outs(%2 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.truncf %cst_0 : f64 to f32
      %11 = arith.addf %in, %10 : f32
      linalg.yield %11 : f32
    } -> tensor<?x1x1xf32>
    %7 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%6 : tensor<?x1x1xf32>) outs(%2 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = math.rsqrt %in : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x1xf32>
    %8 = linalg.generic {indexing_maps = [#map9, #map15, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %7 : tensor<?x1x32xf32>, tensor<?x1x1xf32>) outs(%0 : tensor<?x1x32xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x32xf32>
    %9 = linalg.generic {indexing_maps = [#map9, #map16, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%8, %arg1 : tensor<?x1x32xf32>, tensor<32xf32>) outs(%0 : tensor<?x1x32xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x32xf32>
    %collapsed = tensor.collapse_shape %9 [[0], [1, 2]] : tensor<?x1x32xf32> into tensor<?x32xf32>
    return %collapsed : tensor<?x32xf32>
  }
  func.func private @linear_0(%arg0: tensor<?x32xf32>, %arg1: tensor<4x1x4x16xi32>, %arg2: tensor<4x1x16xf16>) -> tensor<?x64xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.000000e+00 : f32
    %c4_i32 = arith.constant 4 : i32
    %c15_i32 = arith.constant 15 : i32
    %c8_i32 = arith.constant 8 : i32
    %cst_0 = arith.constant dense<[[0], [1], [2], [3], [4], [5], [6], [7]]> : tensor<8x1xi32>
    %expanded = tensor.expand_shape %arg1 [[0], [1], [2], [3, 4]] output_shape [4, 1, 4, 1, 16] : tensor<4x1x4x16xi32> into tensor<4x1x4x1x16xi32>
    %0 = tensor.empty() : tensor<8x1xi32>
    %1 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%cst_0 : tensor<8x1xi32>) outs(%0 : tensor<8x1xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.muli %in, %c4_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<8x1xi32>
    %2 = tensor.empty() : tensor<4x1x4x8x16xi32>
    %3 = linalg.generic {indexing_maps = [#map11, #map17, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %1 : tensor<4x1x4x1x16xi32>, tensor<8x1xi32>) outs(%2 : tensor<4x1x4x8x16xi32>) {
    ^bb0(%in: i32, %in_2: i32, %out: i32):
      %17 = arith.shrsi %in, %in_2 : i32
      linalg.yield %17 : i32
    } -> tensor<4x1x4x8x16xi32>
    %4 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%3 : tensor<4x1x4x8x16xi32>) outs(%2 : tensor<4x1x4x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.andi %in, %c15_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<4x1x4x8x16xi32>
    %5 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%4 : tensor<4x1x4x8x16xi32>) outs(%2 : tensor<4x1x4x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.subi %in, %c8_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<4x1x4x8x16xi32>
    %6 = tensor.empty() : tensor<4x1x4x8x16xf32>
    %7 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%5 : tensor<4x1x4x8x16xi32>) outs(%6 : tensor<4x1x4x8x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %17 = arith.sitofp %in : i32 to f32
      linalg.yield %17 : f32
    } -> tensor<4x1x4x8x16xf32>
    %8 = tensor.empty() : tensor<4x1x4x8x16xf16>
    %9 = linalg.generic {indexing_maps = [#map14, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%arg2 : tensor<4x1x16xf16>) outs(%8 : tensor<4x1x4x8x16xf16>) {
    ^bb0(%in: f16, %out: f16):
      linalg.yield %in : f16
    } -> tensor<4x1x4x8x16xf16>
    %10 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%9 : tensor<4x1x4x8x16xf16>) outs(%6 : tensor<4x1x4x8x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %17 = arith.extf %in : f16 to f32
      linalg.yield %17 : f32
    } -> tensor<4x1x4x8x16xf32>
    %11 = linalg.generic {indexing_maps = [#map13, #map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%7, %10 : tensor<4x1x4x8x16xf32>, tensor<4x1x4x8x16xf32>) outs(%6 : tensor<4x1x4x8x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %17 = arith.mulf %in, %in_2 : f32
      linalg.yield %17 : f32
    } -> tensor<4x1x4x8x16xf32>
    %12 = tensor.empty() : tensor<4x16x1x4x8xf32>
    %transposed = linalg.transpose ins(%11 : tensor<4x1x4x8x16xf32>) outs(%12 : tensor<4x16x1x4x8xf32>) permutation = [0, 4, 1, 2, 3] 
    %collapsed = tensor.collapse_shape %transposed [[0, 1], [2, 3, 4]] : tensor<4x16x1x4x8xf32> into tensor<64x32xf32>
    %13 = tensor.empty() : tensor<32x64xf32>
    %transposed_1 = linalg.transpose ins(%collapsed : tensor<64x32xf32>) outs(%13 : tensor<32x64xf32>) permutation = [1, 0] 
    %dim = tensor.dim %arg0, %c0 : tensor<?x32xf32>
    %14 = tensor.empty(%dim) : tensor<?x64xf32>
    %15 = linalg.fill ins(%cst : f32) outs(%14 : tensor<?x64xf32>) -> tensor<?x64xf32>
    %16 = linalg.matmul ins(%arg0, %transposed_1 : tensor<?x32xf32>, tensor<32x64xf32>) outs(%15 : tensor<?x64xf32>) -> tensor<?x64xf32>
    return %16 : tensor<?x64xf32>
  }
  func.func private @columns_0(%arg0: tensor<?x64xf32>) -> tensor<?x32xf32> {
    %c0 = arith.constant 0 : index
    %dim = tensor.dim %arg0, %c0 : tensor<?x64xf32>
    %extracted_slice = tensor.extract_slice %arg0[0, 0] [%dim, 32] [1, 1] : tensor<?x64xf32> to tensor<?x32xf32>
    return %extracted_slice : tensor<?x32xf32>
  }
  func.func private @columns_1(%arg0: tensor<?x64xf32>) -> tensor<?x16xf32> {
    %c0 = arith.constant 0 : index
    %dim = tensor.dim %arg0, %c0 : tensor<?x64xf32>
    %extracted_slice = tensor.extract_slice %arg0[0, 32] [%dim, 16] [1, 1] : tensor<?x64xf32> to tensor<?x16xf32>
    return %extracted_slice : tensor<?x16xf32>
  }
  func.func private @columns_2(%arg0: tensor<?x64xf32>) -> tensor<?x16xf32> {
    %c0 = arith.constant 0 : index
    %dim = tensor.dim %arg0, %c0 : tensor<?x64xf32>
    %extracted_slice = tensor.extract_slice %arg0[0, 48] [%dim, 16] [1, 1] : tensor<?x64xf32> to tensor<?x16xf32>
    return %extracted_slice : tensor<?x16xf32>
  }
  func.func private @rms_norm_1(%arg0: tensor<?x16xf32>, %arg1: tensor<16xf32>) -> tensor<?x16xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 9.9999999999999995E-7 : f64
    %cst_1 = arith.constant 1.600000e+01 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x16xf32>
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [%dim, 1, 16] : tensor<?x16xf32> into tensor<?x1x16xf32>
    %0 = tensor.empty(%dim) : tensor<?x1x16xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %expanded : tensor<?x1x16xf32>, tensor<?x1x16xf32>) outs(%0 : tensor<?x1x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x16xf32>
    %2 = tensor.empty(%dim) : tensor<?x1x1xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<?x1x1xf32>) -> tensor<?x1x1xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map15], iterator_types = ["parallel", "parallel", "reduction"]} ins(%1 : tensor<?x1x16xf32>) outs(%3 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.addf %in, %out : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x1xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4 : tensor<?x1x1xf32>) outs(%2 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.divf %in, %cst_1 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x1xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%5 : tensor<?x1x1xf32>) outs(%2 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.truncf %cst_0 : f64 to f32
      %11 = arith.addf %in, %10 : f32
      linalg.yield %11 : f32
    } -> tensor<?x1x1xf32>
    %7 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%6 : tensor<?x1x1xf32>) outs(%2 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = math.rsqrt %in : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x1xf32>
    %8 = linalg.generic {indexing_maps = [#map9, #map15, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %7 : tensor<?x1x16xf32>, tensor<?x1x1xf32>) outs(%0 : tensor<?x1x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x16xf32>
    %9 = linalg.generic {indexing_maps = [#map9, #map16, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%8, %arg1 : tensor<?x1x16xf32>, tensor<16xf32>) outs(%0 : tensor<?x1x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x16xf32>
    %collapsed = tensor.collapse_shape %9 [[0], [1, 2]] : tensor<?x1x16xf32> into tensor<?x16xf32>
    return %collapsed : tensor<?x16xf32>
  }
  func.func private @rotary_0(%arg0: tensor<?x16xf32>, %arg1: tensor<?x8xf32>, %arg2: tensor<?x8xf32>) -> tensor<?x16xf32> {
    %c0 = arith.constant 0 : index
    %dim = tensor.dim %arg1, %c0 : tensor<?x8xf32>
    %expanded = tensor.expand_shape %arg1 [[0], [1, 2]] output_shape [%dim, 1, 8] : tensor<?x8xf32> into tensor<?x1x8xf32>
    %dim_0 = tensor.dim %arg2, %c0 : tensor<?x8xf32>
    %expanded_1 = tensor.expand_shape %arg2 [[0], [1, 2]] output_shape [%dim_0, 1, 8] : tensor<?x8xf32> into tensor<?x1x8xf32>
    %dim_2 = tensor.dim %arg0, %c0 : tensor<?x16xf32>
    %expanded_3 = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [%dim_2, 1, 16] : tensor<?x16xf32> into tensor<?x1x16xf32>
    %extracted_slice = tensor.extract_slice %expanded_3[0, 0, 0] [%dim_2, 1, 8] [1, 1, 1] : tensor<?x1x16xf32> to tensor<?x1x8xf32>
    %extracted_slice_4 = tensor.extract_slice %expanded_3[0, 0, 8] [%dim_2, 1, 8] [1, 1, 1] : tensor<?x1x16xf32> to tensor<?x1x8xf32>
    %0 = tensor.empty(%dim_2) : tensor<?x1x8xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice, %expanded : tensor<?x1x8xf32>, tensor<?x1x8xf32>) outs(%0 : tensor<?x1x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.mulf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x1x8xf32>
    %2 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_4, %expanded_1 : tensor<?x1x8xf32>, tensor<?x1x8xf32>) outs(%0 : tensor<?x1x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.mulf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x1x8xf32>
    %3 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%1, %2 : tensor<?x1x8xf32>, tensor<?x1x8xf32>) outs(%0 : tensor<?x1x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.subf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x1x8xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_4, %expanded : tensor<?x1x8xf32>, tensor<?x1x8xf32>) outs(%0 : tensor<?x1x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.mulf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x1x8xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice, %expanded_1 : tensor<?x1x8xf32>, tensor<?x1x8xf32>) outs(%0 : tensor<?x1x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.mulf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x1x8xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4, %5 : tensor<?x1x8xf32>, tensor<?x1x8xf32>) outs(%0 : tensor<?x1x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.addf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x1x8xf32>
    %concat = tensor.concat dim(2) %3, %6 : (tensor<?x1x8xf32>, tensor<?x1x8xf32>) -> tensor<?x1x16xf32>
    %collapsed = tensor.collapse_shape %concat [[0], [1, 2]] : tensor<?x1x16xf32> into tensor<?x16xf32>
    return %collapsed : tensor<?x16xf32>
  }
  func.func private @store_kv_0(%arg0: tensor<?x16xf32>, %arg1: tensor<?x16xf32>, %arg2: tensor<1x1x?x16xf16>, %arg3: tensor<1x1x?x16xf16>, %arg4: tensor<?xi64>) -> (tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>) {
    %c0_i64 = arith.constant 0 : i64
    %c0 = arith.constant 0 : index
    %c2 = arith.constant 2 : index
    %c-1 = arith.constant -1 : index
    %dim = tensor.dim %arg0, %c0 : tensor<?x16xf32>
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [%dim, 1, 16] : tensor<?x16xf32> into tensor<?x1x16xf32>
    %0 = tensor.empty(%dim) : tensor<?x1x16xf16>
    %1 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded : tensor<?x1x16xf32>) outs(%0 : tensor<?x1x16xf16>) {
    ^bb0(%in: f32, %out: f16):
      %40 = arith.truncf %in : f32 to f16
      linalg.yield %40 : f16
    } -> tensor<?x1x16xf16>
    %2 = tensor.empty(%dim) : tensor<1x?x16xf16>
    %transposed = linalg.transpose ins(%1 : tensor<?x1x16xf16>) outs(%2 : tensor<1x?x16xf16>) permutation = [1, 0, 2] 
    %expanded_0 = tensor.expand_shape %transposed [[0, 1], [2], [3]] output_shape [1, 1, %dim, 16] : tensor<1x?x16xf16> into tensor<1x1x?x16xf16>
    %dim_1 = tensor.dim %arg4, %c0 : tensor<?xi64>
    %3 = arith.index_cast %dim_1 : index to i64
    %4 = arith.index_cast %dim : index to i64
    %5 = arith.subi %3, %4 : i64
    %dim_2 = tensor.dim %arg2, %c2 : tensor<1x1x?x16xf16>
    %6 = arith.index_cast %dim_2 : index to i64
    %7 = arith.addi %5, %6 : i64
    %8 = arith.cmpi sge, %5, %c0_i64 : i64
    %9 = arith.select %8, %5, %7 : i64
    %10 = arith.maxsi %9, %c0_i64 : i64
    %11 = arith.minsi %10, %6 : i64
    %12 = arith.index_cast %11 : i64 to index
    %13 = arith.cmpi slt, %dim_1, %c0 : index
    %14 = arith.addi %dim_1, %dim_2 : index
    %15 = arith.select %13, %14, %dim_1 : index
    %16 = arith.cmpi slt, %15, %c0 : index
    %17 = arith.select %16, %c-1, %15 : index
    %18 = arith.minsi %17, %dim_2 : index
    %19 = arith.subi %18, %12 : index
    %20 = arith.maxsi %19, %c0 : index
    %inserted_slice = tensor.insert_slice %expanded_0 into %arg2[0, 0, %12, 0] [1, 1, %20, 16] [1, 1, 1, 1] : tensor<1x1x?x16xf16> into tensor<1x1x?x16xf16>
    %dim_3 = tensor.dim %arg1, %c0 : tensor<?x16xf32>
    %expanded_4 = tensor.expand_shape %arg1 [[0], [1, 2]] output_shape [%dim_3, 1, 16] : tensor<?x16xf32> into tensor<?x1x16xf32>
    %21 = tensor.empty(%dim_3) : tensor<?x1x16xf16>
    %22 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded_4 : tensor<?x1x16xf32>) outs(%21 : tensor<?x1x16xf16>) {
    ^bb0(%in: f32, %out: f16):
      %40 = arith.truncf %in : f32 to f16
      linalg.yield %40 : f16
    } -> tensor<?x1x16xf16>
    %23 = tensor.empty(%dim_3) : tensor<1x?x16xf16>
    %transposed_5 = linalg.transpose ins(%22 : tensor<?x1x16xf16>) outs(%23 : tensor<1x?x16xf16>) permutation = [1, 0, 2] 
    %expanded_6 = tensor.expand_shape %transposed_5 [[0, 1], [2], [3]] output_shape [1, 1, %dim_3, 16] : tensor<1x?x16xf16> into tensor<1x1x?x16xf16>
    %24 = arith.index_cast %dim_3 : index to i64
    %25 = arith.subi %3, %24 : i64
    %dim_7 = tensor.dim %arg3, %c2 : tensor<1x1x?x16xf16>
    %26 = arith.index_cast %dim_7 : index to i64
    %27 = arith.addi %25, %26 : i64
    %28 = arith.cmpi sge, %25, %c0_i64 : i64
    %29 = arith.select %28, %25, %27 : i64
    %30 = arith.maxsi %29, %c0_i64 : i64
    %31 = arith.minsi %30, %26 : i64
    %32 = arith.index_cast %31 : i64 to index
    %33 = arith.addi %dim_1, %dim_7 : index
    %34 = arith.select %13, %33, %dim_1 : index
    %35 = arith.cmpi slt, %34, %c0 : index
    %36 = arith.select %35, %c-1, %34 : index
    %37 = arith.minsi %36, %dim_7 : index
    %38 = arith.subi %37, %32 : index
    %39 = arith.maxsi %38, %c0 : index
    %inserted_slice_8 = tensor.insert_slice %expanded_6 into %arg3[0, 0, %32, 0] [1, 1, %39, 16] [1, 1, 1, 1] : tensor<1x1x?x16xf16> into tensor<1x1x?x16xf16>
    return %inserted_slice, %inserted_slice_8 : tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>
  }
  func.func private @rms_norm_2(%arg0: tensor<?x32xf32>, %arg1: tensor<16xf32>) -> tensor<?x32xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 9.9999999999999995E-7 : f64
    %cst_1 = arith.constant 1.600000e+01 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x32xf32>
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [%dim, 2, 16] : tensor<?x32xf32> into tensor<?x2x16xf32>
    %0 = tensor.empty(%dim) : tensor<?x2x16xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %expanded : tensor<?x2x16xf32>, tensor<?x2x16xf32>) outs(%0 : tensor<?x2x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x2x16xf32>
    %2 = tensor.empty(%dim) : tensor<?x2x1xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<?x2x1xf32>) -> tensor<?x2x1xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map15], iterator_types = ["parallel", "parallel", "reduction"]} ins(%1 : tensor<?x2x16xf32>) outs(%3 : tensor<?x2x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.addf %in, %out : f32
      linalg.yield %10 : f32
    } -> tensor<?x2x1xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4 : tensor<?x2x1xf32>) outs(%2 : tensor<?x2x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.divf %in, %cst_1 : f32
      linalg.yield %10 : f32
    } -> tensor<?x2x1xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%5 : tensor<?x2x1xf32>) outs(%2 : tensor<?x2x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.truncf %cst_0 : f64 to f32
      %11 = arith.addf %in, %10 : f32
      linalg.yield %11 : f32
    } -> tensor<?x2x1xf32>
    %7 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%6 : tensor<?x2x1xf32>) outs(%2 : tensor<?x2x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = math.rsqrt %in : f32
      linalg.yield %10 : f32
    } -> tensor<?x2x1xf32>
    %8 = linalg.generic {indexing_maps = [#map9, #map15, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %7 : tensor<?x2x16xf32>, tensor<?x2x1xf32>) outs(%0 : tensor<?x2x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x2x16xf32>
    %9 = linalg.generic {indexing_maps = [#map9, #map16, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%8, %arg1 : tensor<?x2x16xf32>, tensor<16xf32>) outs(%0 : tensor<?x2x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x2x16xf32>
    %collapsed = tensor.collapse_shape %9 [[0], [1, 2]] : tensor<?x2x16xf32> into tensor<?x32xf32>
    return %collapsed : tensor<?x32xf32>
  }
  func.func private @rotary_1(%arg0: tensor<?x32xf32>, %arg1: tensor<?x8xf32>, %arg2: tensor<?x8xf32>) -> tensor<?x32xf32> {
    %c0 = arith.constant 0 : index
    %dim = tensor.dim %arg1, %c0 : tensor<?x8xf32>
    %expanded = tensor.expand_shape %arg1 [[0], [1, 2]] output_shape [%dim, 1, 8] : tensor<?x8xf32> into tensor<?x1x8xf32>
    %dim_0 = tensor.dim %arg2, %c0 : tensor<?x8xf32>
    %expanded_1 = tensor.expand_shape %arg2 [[0], [1, 2]] output_shape [%dim_0, 1, 8] : tensor<?x8xf32> into tensor<?x1x8xf32>
    %dim_2 = tensor.dim %arg0, %c0 : tensor<?x32xf32>
    %expanded_3 = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [%dim_2, 2, 16] : tensor<?x32xf32> into tensor<?x2x16xf32>
    %extracted_slice = tensor.extract_slice %expanded_3[0, 0, 0] [%dim_2, 2, 8] [1, 1, 1] : tensor<?x2x16xf32> to tensor<?x2x8xf32>
    %extracted_slice_4 = tensor.extract_slice %expanded_3[0, 0, 8] [%dim_2, 2, 8] [1, 1, 1] : tensor<?x2x16xf32> to tensor<?x2x8xf32>
    %0 = tensor.empty(%dim_2) : tensor<?x2x8xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map18, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice, %expanded : tensor<?x2x8xf32>, tensor<?x1x8xf32>) outs(%0 : tensor<?x2x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.mulf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x2x8xf32>
    %2 = linalg.generic {indexing_maps = [#map9, #map18, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_4, %expanded_1 : tensor<?x2x8xf32>, tensor<?x1x8xf32>) outs(%0 : tensor<?x2x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.mulf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x2x8xf32>
    %3 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%1, %2 : tensor<?x2x8xf32>, tensor<?x2x8xf32>) outs(%0 : tensor<?x2x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.subf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x2x8xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map18, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_4, %expanded : tensor<?x2x8xf32>, tensor<?x1x8xf32>) outs(%0 : tensor<?x2x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.mulf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x2x8xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map18, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice, %expanded_1 : tensor<?x2x8xf32>, tensor<?x1x8xf32>) outs(%0 : tensor<?x2x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.mulf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x2x8xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4, %5 : tensor<?x2x8xf32>, tensor<?x2x8xf32>) outs(%0 : tensor<?x2x8xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %7 = arith.addf %in, %in_5 : f32
      linalg.yield %7 : f32
    } -> tensor<?x2x8xf32>
    %concat = tensor.concat dim(2) %3, %6 : (tensor<?x2x8xf32>, tensor<?x2x8xf32>) -> tensor<?x2x16xf32>
    %collapsed = tensor.collapse_shape %concat [[0], [1, 2]] : tensor<?x2x16xf32> into tensor<?x32xf32>
    return %collapsed : tensor<?x32xf32>
  }
  func.func private @attention_0(%arg0: tensor<?x32xf32>, %arg1: tensor<1x1x?x16xf16>, %arg2: tensor<1x1x?x16xf16>, %arg3: tensor<?xi64>, %arg4: tensor<?xi64>) -> tensor<?x32xf32> {
    %c0_i64 = arith.constant 0 : i64
    %c0 = arith.constant 0 : index
    %c-1 = arith.constant -1 : index
    %c2 = arith.constant 2 : index
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense<-1.000000e+30> : tensor<f32>
    %cst_2 = arith.constant 2.500000e-01 : f32
    %dim = tensor.dim %arg1, %c2 : tensor<1x1x?x16xf16>
    %extracted_slice = tensor.extract_slice %arg1[0, 0, 0, 0] [1, 1, %dim, 16] [1, 1, 1, 1] : tensor<1x1x?x16xf16> to tensor<1x1x?x16xf16>
    %collapsed = tensor.collapse_shape %extracted_slice [[0, 1], [2], [3]] : tensor<1x1x?x16xf16> into tensor<1x?x16xf16>
    %dim_3 = tensor.dim %arg3, %c0 : tensor<?xi64>
    %0 = arith.index_cast %dim : index to i64
    %1 = arith.minsi %0, %c0_i64 : i64
    %2 = arith.index_cast %1 : i64 to index
    %3 = arith.cmpi slt, %dim_3, %c0 : index
    %4 = arith.addi %dim_3, %dim : index
    %5 = arith.select %3, %4, %dim_3 : index
    %6 = arith.cmpi slt, %5, %c0 : index
    %7 = arith.select %6, %c-1, %5 : index
    %8 = arith.minsi %7, %dim : index
    %9 = arith.subi %8, %2 : index
    %10 = arith.maxsi %9, %c0 : index
    %extracted_slice_4 = tensor.extract_slice %collapsed[0, %2, 0] [1, %10, 16] [1, 1, 1] : tensor<1x?x16xf16> to tensor<1x?x16xf16>
    %11 = tensor.empty(%10) : tensor<1x?x16xf32>
    %12 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_4 : tensor<1x?x16xf16>) outs(%11 : tensor<1x?x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %60 = arith.extf %in : f16 to f32
      linalg.yield %60 : f32
    } -> tensor<1x?x16xf32>
    %dim_5 = tensor.dim %arg2, %c2 : tensor<1x1x?x16xf16>
    %extracted_slice_6 = tensor.extract_slice %arg2[0, 0, 0, 0] [1, 1, %dim_5, 16] [1, 1, 1, 1] : tensor<1x1x?x16xf16> to tensor<1x1x?x16xf16>
    %collapsed_7 = tensor.collapse_shape %extracted_slice_6 [[0, 1], [2], [3]] : tensor<1x1x?x16xf16> into tensor<1x?x16xf16>
    %13 = arith.index_cast %dim_5 : index to i64
    %14 = arith.minsi %13, %c0_i64 : i64
    %15 = arith.index_cast %14 : i64 to index
    %16 = arith.addi %dim_3, %dim_5 : index
    %17 = arith.select %3, %16, %dim_3 : index
    %18 = arith.cmpi slt, %17, %c0 : index
    %19 = arith.select %18, %c-1, %17 : index
    %20 = arith.minsi %19, %dim_5 : index
    %21 = arith.subi %20, %15 : index
    %22 = arith.maxsi %21, %c0 : index
    %extracted_slice_8 = tensor.extract_slice %collapsed_7[0, %15, 0] [1, %22, 16] [1, 1, 1] : tensor<1x?x16xf16> to tensor<1x?x16xf16>
    %23 = tensor.empty(%22) : tensor<1x?x16xf32>
    %24 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_8 : tensor<1x?x16xf16>) outs(%23 : tensor<1x?x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %60 = arith.extf %in : f16 to f32
      linalg.yield %60 : f32
    } -> tensor<1x?x16xf32>
    %dim_9 = tensor.dim %arg4, %c0 : tensor<?xi64>
    %expanded = tensor.expand_shape %arg4 [[0, 1]] output_shape [%dim_9, 1] : tensor<?xi64> into tensor<?x1xi64>
    %25 = tensor.empty(%dim_9, %dim_3) : tensor<?x?xi64>
    %26 = linalg.generic {indexing_maps = [#map1, #map2, #map3], iterator_types = ["parallel", "parallel"]} ins(%expanded, %arg3 : tensor<?x1xi64>, tensor<?xi64>) outs(%25 : tensor<?x?xi64>) {
    ^bb0(%in: i64, %in_21: i64, %out: i64):
      %60 = arith.subi %in, %in_21 : i64
      linalg.yield %60 : i64
    } -> tensor<?x?xi64>
    %27 = tensor.empty(%dim_9, %dim_3) : tensor<?x?xi1>
    %28 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%26 : tensor<?x?xi64>) outs(%27 : tensor<?x?xi1>) {
    ^bb0(%in: i64, %out: i1):
      %60 = arith.cmpi sge, %in, %c0_i64 : i64
      linalg.yield %60 : i1
    } -> tensor<?x?xi1>
    %dim_10 = tensor.dim %arg0, %c0 : tensor<?x32xf32>
    %29 = tensor.empty(%dim_10) : tensor<?x32xf32>
    %30 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<?x32xf32>) outs(%29 : tensor<?x32xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.mulf %in, %cst_2 : f32
      linalg.yield %60 : f32
    } -> tensor<?x32xf32>
    %expanded_11 = tensor.expand_shape %30 [[0], [1, 2, 3]] output_shape [%dim_10, 1, 2, 16] : tensor<?x32xf32> into tensor<?x1x2x16xf32>
    %31 = tensor.empty(%dim_10) : tensor<1x?x2x16xf32>
    %transposed = linalg.transpose ins(%expanded_11 : tensor<?x1x2x16xf32>) outs(%31 : tensor<1x?x2x16xf32>) permutation = [1, 0, 2, 3] 
    %collapsed_12 = tensor.collapse_shape %transposed [[0], [1, 2], [3]] : tensor<1x?x2x16xf32> into tensor<1x?x16xf32>
    %32 = tensor.empty(%10) : tensor<1x16x?xf32>
    %transposed_13 = linalg.transpose ins(%12 : tensor<1x?x16xf32>) outs(%32 : tensor<1x16x?xf32>) permutation = [0, 2, 1] 
    %33 = affine.apply #map19()[%dim_10]
    %34 = tensor.empty(%33, %10) : tensor<1x?x?xf32>
    %35 = linalg.fill ins(%cst : f32) outs(%34 : tensor<1x?x?xf32>) -> tensor<1x?x?xf32>
    %36 = linalg.batch_matmul ins(%collapsed_12, %transposed_13 : tensor<1x?x16xf32>, tensor<1x16x?xf32>) outs(%35 : tensor<1x?x?xf32>) -> tensor<1x?x?xf32>
    %37 = arith.divsi %33, %c2 : index
    %expanded_14 = tensor.expand_shape %36 [[0], [1, 2], [3]] output_shape [1, %37, 2, %10] : tensor<1x?x?xf32> into tensor<1x?x2x?xf32>
    %expanded_15 = tensor.expand_shape %28 [[0], [1, 2]] output_shape [%dim_9, 1, %dim_3] : tensor<?x?xi1> into tensor<?x1x?xi1>
    %38 = tensor.empty(%dim_9, %dim_3) : tensor<1x?x2x?xf32>
    %39 = linalg.generic {indexing_maps = [#map20, #map7, #map21, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_15, %expanded_14, %cst_1 : tensor<?x1x?xi1>, tensor<1x?x2x?xf32>, tensor<f32>) outs(%38 : tensor<1x?x2x?xf32>) {
    ^bb0(%in: i1, %in_21: f32, %in_22: f32, %out: f32):
      %60 = arith.select %in, %in_21, %in_22 : f32
      linalg.yield %60 : f32
    } -> tensor<1x?x2x?xf32>
    %40 = tensor.empty(%dim_9) : tensor<1x?x2xi64>
    %41 = linalg.fill ins(%c0_i64 : i64) outs(%40 : tensor<1x?x2xi64>) -> tensor<1x?x2xi64>
    %42 = tensor.empty(%dim_9) : tensor<1x?x2xf32>
    %43 = linalg.fill ins(%cst_0 : f32) outs(%42 : tensor<1x?x2xf32>) -> tensor<1x?x2xf32>
    %44:2 = linalg.generic {indexing_maps = [#map7, #map22, #map22], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%39 : tensor<1x?x2x?xf32>) outs(%43, %41 : tensor<1x?x2xf32>, tensor<1x?x2xi64>) {
    ^bb0(%in: f32, %out: f32, %out_21: i64):
      %60 = linalg.index 3 : index
      %61 = arith.index_cast %60 : index to i64
      %62 = arith.maximumf %in, %out : f32
      %63 = arith.cmpf ogt, %in, %out : f32
      %64 = arith.select %63, %61, %out_21 : i64
      linalg.yield %62, %64 : f32, i64
    } -> (tensor<1x?x2xf32>, tensor<1x?x2xi64>)
    %expanded_16 = tensor.expand_shape %44#0 [[0], [1], [2, 3]] output_shape [1, %dim_9, 2, 1] : tensor<1x?x2xf32> into tensor<1x?x2x1xf32>
    %45 = linalg.generic {indexing_maps = [#map7, #map23, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%39, %expanded_16 : tensor<1x?x2x?xf32>, tensor<1x?x2x1xf32>) outs(%38 : tensor<1x?x2x?xf32>) {
    ^bb0(%in: f32, %in_21: f32, %out: f32):
      %60 = arith.subf %in, %in_21 : f32
      linalg.yield %60 : f32
    } -> tensor<1x?x2x?xf32>
    %46 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%45 : tensor<1x?x2x?xf32>) outs(%38 : tensor<1x?x2x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = math.exp %in : f32
      linalg.yield %60 : f32
    } -> tensor<1x?x2x?xf32>
    %47 = tensor.empty(%dim_9) : tensor<1x?x2x1xf32>
    %48 = linalg.fill ins(%cst : f32) outs(%47 : tensor<1x?x2x1xf32>) -> tensor<1x?x2x1xf32>
    %49 = linalg.generic {indexing_maps = [#map7, #map23], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%46 : tensor<1x?x2x?xf32>) outs(%48 : tensor<1x?x2x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %60 = arith.addf %in, %out : f32
      linalg.yield %60 : f32
    } -> tensor<1x?x2x1xf32>
    %50 = linalg.generic {indexing_maps = [#map7, #map23, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%46, %49 : tensor<1x?x2x?xf32>, tensor<1x?x2x1xf32>) outs(%38 : tensor<1x?x2x?xf32>) {
    ^bb0(%in: f32, %in_21: f32, %out: f32):
      %60 = arith.divf %in, %in_21 : f32
      linalg.yield %60 : f32
    } -> tensor<1x?x2x?xf32>
    %collapsed_17 = tensor.collapse_shape %50 [[0], [1, 2], [3]] : tensor<1x?x2x?xf32> into tensor<1x?x?xf32>
    %51 = affine.apply #map19()[%dim_9]
    %52 = arith.index_cast %dim_3 : index to i64
    %53 = arith.index_cast %22 : index to i64
    %54 = arith.cmpi eq, %52, %53 : i64
    cf.assert %54, "mismatching contracting dimension"
    %55 = tensor.empty(%51) : tensor<1x?x16xf32>
    %56 = linalg.fill ins(%cst : f32) outs(%55 : tensor<1x?x16xf32>) -> tensor<1x?x16xf32>
    %57 = linalg.batch_matmul ins(%collapsed_17, %24 : tensor<1x?x?xf32>, tensor<1x?x16xf32>) outs(%56 : tensor<1x?x16xf32>) -> tensor<1x?x16xf32>
    %58 = arith.divsi %51, %c2 : index
    %expanded_18 = tensor.expand_shape %57 [[0], [1, 2], [3]] output_shape [1, %58, 2, 16] : tensor<1x?x16xf32> into tensor<1x?x2x16xf32>
    %59 = tensor.empty(%58) : tensor<?x1x2x16xf32>
    %transposed_19 = linalg.transpose ins(%expanded_18 : tensor<1x?x2x16xf32>) outs(%59 : tensor<?x1x2x16xf32>) permutation = [1, 0, 2, 3] 
    %collapsed_20 = tensor.collapse_shape %transposed_19 [[0], [1, 2, 3]] : tensor<?x1x2x16xf32> into tensor<?x32xf32>
    return %collapsed_20 : tensor<?x32xf32>
  }
  func.func private @linear_1(%arg0: tensor<?x32xf32>, %arg1: tensor<2x1x4x16xi32>, %arg2: tensor<2x1x16xf16>) -> tensor<?x32xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.000000e+00 : f32
    %c4_i32 = arith.constant 4 : i32
    %c15_i32 = arith.constant 15 : i32
    %c8_i32 = arith.constant 8 : i32
    %cst_0 = arith.constant dense<[[0], [1], [2], [3], [4], [5], [6], [7]]> : tensor<8x1xi32>
    %expanded = tensor.expand_shape %arg1 [[0], [1], [2], [3, 4]] output_shape [2, 1, 4, 1, 16] : tensor<2x1x4x16xi32> into tensor<2x1x4x1x16xi32>
    %0 = tensor.empty() : tensor<8x1xi32>
    %1 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%cst_0 : tensor<8x1xi32>) outs(%0 : tensor<8x1xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.muli %in, %c4_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<8x1xi32>
    %2 = tensor.empty() : tensor<2x1x4x8x16xi32>
    %3 = linalg.generic {indexing_maps = [#map11, #map17, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %1 : tensor<2x1x4x1x16xi32>, tensor<8x1xi32>) outs(%2 : tensor<2x1x4x8x16xi32>) {
    ^bb0(%in: i32, %in_2: i32, %out: i32):
      %17 = arith.shrsi %in, %in_2 : i32
      linalg.yield %17 : i32
    } -> tensor<2x1x4x8x16xi32>
    %4 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%3 : tensor<2x1x4x8x16xi32>) outs(%2 : tensor<2x1x4x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.andi %in, %c15_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<2x1x4x8x16xi32>
    %5 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%4 : tensor<2x1x4x8x16xi32>) outs(%2 : tensor<2x1x4x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.subi %in, %c8_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<2x1x4x8x16xi32>
    %6 = tensor.empty() : tensor<2x1x4x8x16xf32>
    %7 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%5 : tensor<2x1x4x8x16xi32>) outs(%6 : tensor<2x1x4x8x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %17 = arith.sitofp %in : i32 to f32
      linalg.yield %17 : f32
    } -> tensor<2x1x4x8x16xf32>
    %8 = tensor.empty() : tensor<2x1x4x8x16xf16>
    %9 = linalg.generic {indexing_maps = [#map14, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%arg2 : tensor<2x1x16xf16>) outs(%8 : tensor<2x1x4x8x16xf16>) {
    ^bb0(%in: f16, %out: f16):
      linalg.yield %in : f16
    } -> tensor<2x1x4x8x16xf16>
    %10 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%9 : tensor<2x1x4x8x16xf16>) outs(%6 : tensor<2x1x4x8x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %17 = arith.extf %in : f16 to f32
      linalg.yield %17 : f32
    } -> tensor<2x1x4x8x16xf32>
    %11 = linalg.generic {indexing_maps = [#map13, #map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%7, %10 : tensor<2x1x4x8x16xf32>, tensor<2x1x4x8x16xf32>) outs(%6 : tensor<2x1x4x8x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %17 = arith.mulf %in, %in_2 : f32
      linalg.yield %17 : f32
    } -> tensor<2x1x4x8x16xf32>
    %12 = tensor.empty() : tensor<2x16x1x4x8xf32>
    %transposed = linalg.transpose ins(%11 : tensor<2x1x4x8x16xf32>) outs(%12 : tensor<2x16x1x4x8xf32>) permutation = [0, 4, 1, 2, 3] 
    %collapsed = tensor.collapse_shape %transposed [[0, 1], [2, 3, 4]] : tensor<2x16x1x4x8xf32> into tensor<32x32xf32>
    %13 = tensor.empty() : tensor<32x32xf32>
    %transposed_1 = linalg.transpose ins(%collapsed : tensor<32x32xf32>) outs(%13 : tensor<32x32xf32>) permutation = [1, 0] 
    %dim = tensor.dim %arg0, %c0 : tensor<?x32xf32>
    %14 = tensor.empty(%dim) : tensor<?x32xf32>
    %15 = linalg.fill ins(%cst : f32) outs(%14 : tensor<?x32xf32>) -> tensor<?x32xf32>
    %16 = linalg.matmul ins(%arg0, %transposed_1 : tensor<?x32xf32>, tensor<32x32xf32>) outs(%15 : tensor<?x32xf32>) -> tensor<?x32xf32>
    return %16 : tensor<?x32xf32>
  }
  func.func private @rms_norm_3(%arg0: tensor<?x32xf32>, %arg1: tensor<32xf32>) -> tensor<?x32xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 9.9999999999999995E-7 : f64
    %cst_1 = arith.constant 3.200000e+01 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x32xf32>
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [%dim, 1, 32] : tensor<?x32xf32> into tensor<?x1x32xf32>
    %0 = tensor.empty(%dim) : tensor<?x1x32xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %expanded : tensor<?x1x32xf32>, tensor<?x1x32xf32>) outs(%0 : tensor<?x1x32xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x32xf32>
    %2 = tensor.empty(%dim) : tensor<?x1x1xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<?x1x1xf32>) -> tensor<?x1x1xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map15], iterator_types = ["parallel", "parallel", "reduction"]} ins(%1 : tensor<?x1x32xf32>) outs(%3 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.addf %in, %out : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x1xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4 : tensor<?x1x1xf32>) outs(%2 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.divf %in, %cst_1 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x1xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%5 : tensor<?x1x1xf32>) outs(%2 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.truncf %cst_0 : f64 to f32
      %11 = arith.addf %in, %10 : f32
      linalg.yield %11 : f32
    } -> tensor<?x1x1xf32>
    %7 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%6 : tensor<?x1x1xf32>) outs(%2 : tensor<?x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = math.rsqrt %in : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x1xf32>
    %8 = linalg.generic {indexing_maps = [#map9, #map15, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %7 : tensor<?x1x32xf32>, tensor<?x1x1xf32>) outs(%0 : tensor<?x1x32xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x32xf32>
    %9 = linalg.generic {indexing_maps = [#map9, #map16, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%8, %arg1 : tensor<?x1x32xf32>, tensor<32xf32>) outs(%0 : tensor<?x1x32xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<?x1x32xf32>
    %collapsed = tensor.collapse_shape %9 [[0], [1, 2]] : tensor<?x1x32xf32> into tensor<?x32xf32>
    return %collapsed : tensor<?x32xf32>
  }
  func.func private @linear_2(%arg0: tensor<?x32xf32>, %arg1: tensor<4x1x4x16xi32>, %arg2: tensor<4x1x16xf16>) -> tensor<?x64xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.000000e+00 : f32
    %c4_i32 = arith.constant 4 : i32
    %c15_i32 = arith.constant 15 : i32
    %c8_i32 = arith.constant 8 : i32
    %cst_0 = arith.constant dense<[[0], [1], [2], [3], [4], [5], [6], [7]]> : tensor<8x1xi32>
    %expanded = tensor.expand_shape %arg1 [[0], [1], [2], [3, 4]] output_shape [4, 1, 4, 1, 16] : tensor<4x1x4x16xi32> into tensor<4x1x4x1x16xi32>
    %0 = tensor.empty() : tensor<8x1xi32>
    %1 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%cst_0 : tensor<8x1xi32>) outs(%0 : tensor<8x1xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.muli %in, %c4_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<8x1xi32>
    %2 = tensor.empty() : tensor<4x1x4x8x16xi32>
    %3 = linalg.generic {indexing_maps = [#map11, #map17, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %1 : tensor<4x1x4x1x16xi32>, tensor<8x1xi32>) outs(%2 : tensor<4x1x4x8x16xi32>) {
    ^bb0(%in: i32, %in_2: i32, %out: i32):
      %17 = arith.shrsi %in, %in_2 : i32
      linalg.yield %17 : i32
    } -> tensor<4x1x4x8x16xi32>
    %4 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%3 : tensor<4x1x4x8x16xi32>) outs(%2 : tensor<4x1x4x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.andi %in, %c15_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<4x1x4x8x16xi32>
    %5 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%4 : tensor<4x1x4x8x16xi32>) outs(%2 : tensor<4x1x4x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.subi %in, %c8_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<4x1x4x8x16xi32>
    %6 = tensor.empty() : tensor<4x1x4x8x16xf32>
    %7 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%5 : tensor<4x1x4x8x16xi32>) outs(%6 : tensor<4x1x4x8x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %17 = arith.sitofp %in : i32 to f32
      linalg.yield %17 : f32
    } -> tensor<4x1x4x8x16xf32>
    %8 = tensor.empty() : tensor<4x1x4x8x16xf16>
    %9 = linalg.generic {indexing_maps = [#map14, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%arg2 : tensor<4x1x16xf16>) outs(%8 : tensor<4x1x4x8x16xf16>) {
    ^bb0(%in: f16, %out: f16):
      linalg.yield %in : f16
    } -> tensor<4x1x4x8x16xf16>
    %10 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%9 : tensor<4x1x4x8x16xf16>) outs(%6 : tensor<4x1x4x8x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %17 = arith.extf %in : f16 to f32
      linalg.yield %17 : f32
    } -> tensor<4x1x4x8x16xf32>
    %11 = linalg.generic {indexing_maps = [#map13, #map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%7, %10 : tensor<4x1x4x8x16xf32>, tensor<4x1x4x8x16xf32>) outs(%6 : tensor<4x1x4x8x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %17 = arith.mulf %in, %in_2 : f32
      linalg.yield %17 : f32
    } -> tensor<4x1x4x8x16xf32>
    %12 = tensor.empty() : tensor<4x16x1x4x8xf32>
    %transposed = linalg.transpose ins(%11 : tensor<4x1x4x8x16xf32>) outs(%12 : tensor<4x16x1x4x8xf32>) permutation = [0, 4, 1, 2, 3] 
    %collapsed = tensor.collapse_shape %transposed [[0, 1], [2, 3, 4]] : tensor<4x16x1x4x8xf32> into tensor<64x32xf32>
    %13 = tensor.empty() : tensor<32x64xf32>
    %transposed_1 = linalg.transpose ins(%collapsed : tensor<64x32xf32>) outs(%13 : tensor<32x64xf32>) permutation = [1, 0] 
    %dim = tensor.dim %arg0, %c0 : tensor<?x32xf32>
    %14 = tensor.empty(%dim) : tensor<?x64xf32>
    %15 = linalg.fill ins(%cst : f32) outs(%14 : tensor<?x64xf32>) -> tensor<?x64xf32>
    %16 = linalg.matmul ins(%arg0, %transposed_1 : tensor<?x32xf32>, tensor<32x64xf32>) outs(%15 : tensor<?x64xf32>) -> tensor<?x64xf32>
    return %16 : tensor<?x64xf32>
  }
  func.func private @gate_0(%arg0: tensor<?x64xf32>) -> tensor<?x32xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 1.000000e+00 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x64xf32>
    %extracted_slice = tensor.extract_slice %arg0[0, 0] [%dim, 32] [1, 1] : tensor<?x64xf32> to tensor<?x32xf32>
    %extracted_slice_0 = tensor.extract_slice %arg0[0, 32] [%dim, 32] [1, 1] : tensor<?x64xf32> to tensor<?x32xf32>
    %0 = tensor.empty(%dim) : tensor<?x32xf32>
    %1 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%extracted_slice : tensor<?x32xf32>) outs(%0 : tensor<?x32xf32>) {
    ^bb0(%in: f32, %out: f32):
      %4 = arith.negf %in : f32
      %5 = math.exp %4 : f32
      %6 = arith.addf %5, %cst : f32
      %7 = arith.divf %cst, %6 : f32
      linalg.yield %7 : f32
    } -> tensor<?x32xf32>
    %2 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%1, %extracted_slice : tensor<?x32xf32>, tensor<?x32xf32>) outs(%0 : tensor<?x32xf32>) {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %4 = arith.mulf %in, %in_1 : f32
      linalg.yield %4 : f32
    } -> tensor<?x32xf32>
    %3 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%2, %extracted_slice_0 : tensor<?x32xf32>, tensor<?x32xf32>) outs(%0 : tensor<?x32xf32>) {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %4 = arith.mulf %in, %in_1 : f32
      linalg.yield %4 : f32
    } -> tensor<?x32xf32>
    return %3 : tensor<?x32xf32>
  }
  func.func private @linear_3(%arg0: tensor<?x32xf32>, %arg1: tensor<2x1x8x16xi32>, %arg2: tensor<2x1x16xf16>) -> tensor<?x32xf32> {
    %c0 = arith.constant 0 : index
    %cst = arith.constant 0.000000e+00 : f32
    %c8_i32 = arith.constant 8 : i32
    %c255_i32 = arith.constant 255 : i32
    %c128_i32 = arith.constant 128 : i32
    %cst_0 = arith.constant dense<[[0], [1], [2], [3]]> : tensor<4x1xi32>
    %expanded = tensor.expand_shape %arg1 [[0], [1], [2], [3, 4]] output_shape [2, 1, 8, 1, 16] : tensor<2x1x8x16xi32> into tensor<2x1x8x1x16xi32>
    %0 = tensor.empty() : tensor<4x1xi32>
    %1 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%cst_0 : tensor<4x1xi32>) outs(%0 : tensor<4x1xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.muli %in, %c8_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<4x1xi32>
    %2 = tensor.empty() : tensor<2x1x8x4x16xi32>
    %3 = linalg.generic {indexing_maps = [#map11, #map17, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %1 : tensor<2x1x8x1x16xi32>, tensor<4x1xi32>) outs(%2 : tensor<2x1x8x4x16xi32>) {
    ^bb0(%in: i32, %in_2: i32, %out: i32):
      %17 = arith.shrsi %in, %in_2 : i32
      linalg.yield %17 : i32
    } -> tensor<2x1x8x4x16xi32>
    %4 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%3 : tensor<2x1x8x4x16xi32>) outs(%2 : tensor<2x1x8x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.andi %in, %c255_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<2x1x8x4x16xi32>
    %5 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%4 : tensor<2x1x8x4x16xi32>) outs(%2 : tensor<2x1x8x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %17 = arith.subi %in, %c128_i32 : i32
      linalg.yield %17 : i32
    } -> tensor<2x1x8x4x16xi32>
    %6 = tensor.empty() : tensor<2x1x8x4x16xf32>
    %7 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%5 : tensor<2x1x8x4x16xi32>) outs(%6 : tensor<2x1x8x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %17 = arith.sitofp %in : i32 to f32
      linalg.yield %17 : f32
    } -> tensor<2x1x8x4x16xf32>
    %8 = tensor.empty() : tensor<2x1x8x4x16xf16>
    %9 = linalg.generic {indexing_maps = [#map14, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%arg2 : tensor<2x1x16xf16>) outs(%8 : tensor<2x1x8x4x16xf16>) {
    ^bb0(%in: f16, %out: f16):
      linalg.yield %in : f16
    } -> tensor<2x1x8x4x16xf16>
    %10 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%9 : tensor<2x1x8x4x16xf16>) outs(%6 : tensor<2x1x8x4x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %17 = arith.extf %in : f16 to f32
      linalg.yield %17 : f32
    } -> tensor<2x1x8x4x16xf32>
    %11 = linalg.generic {indexing_maps = [#map13, #map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%7, %10 : tensor<2x1x8x4x16xf32>, tensor<2x1x8x4x16xf32>) outs(%6 : tensor<2x1x8x4x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %17 = arith.mulf %in, %in_2 : f32
      linalg.yield %17 : f32
    } -> tensor<2x1x8x4x16xf32>
    %12 = tensor.empty() : tensor<2x16x1x8x4xf32>
    %transposed = linalg.transpose ins(%11 : tensor<2x1x8x4x16xf32>) outs(%12 : tensor<2x16x1x8x4xf32>) permutation = [0, 4, 1, 2, 3] 
    %collapsed = tensor.collapse_shape %transposed [[0, 1], [2, 3, 4]] : tensor<2x16x1x8x4xf32> into tensor<32x32xf32>
    %13 = tensor.empty() : tensor<32x32xf32>
    %transposed_1 = linalg.transpose ins(%collapsed : tensor<32x32xf32>) outs(%13 : tensor<32x32xf32>) permutation = [1, 0] 
    %dim = tensor.dim %arg0, %c0 : tensor<?x32xf32>
    %14 = tensor.empty(%dim) : tensor<?x32xf32>
    %15 = linalg.fill ins(%cst : f32) outs(%14 : tensor<?x32xf32>) -> tensor<?x32xf32>
    %16 = linalg.matmul ins(%arg0, %transposed_1 : tensor<?x32xf32>, tensor<32x32xf32>) outs(%15 : tensor<?x32xf32>) -> tensor<?x32xf32>
    return %16 : tensor<?x32xf32>
  }
  func.func private @embedding_1(%arg0: tensor<1xi64>, %arg1: tensor<2x1x4x16xi32>, %arg2: tensor<2x1x16xf16>) -> tensor<1x32xf32> {
    %c16 = arith.constant 16 : index
    %c0_i64 = arith.constant 0 : i64
    %c0_i32 = arith.constant 0 : i32
    %cst = arith.constant 0.000000e+00 : f16
    %c0 = arith.constant 0 : index
    %c4_i32 = arith.constant 4 : i32
    %c15_i32 = arith.constant 15 : i32
    %c8_i32 = arith.constant 8 : i32
    %c15_i64 = arith.constant 15 : i64
    %cst_0 = arith.constant dense<16> : tensor<i64>
    %cst_1 = arith.constant dense<[[0], [1], [2], [3], [4], [5], [6], [7]]> : tensor<8x1xi32>
    %0 = tensor.empty() : tensor<1xi64>
    %1 = linalg.generic {indexing_maps = [#map, #map5, #map], iterator_types = ["parallel"]} ins(%arg0, %cst_0 : tensor<1xi64>, tensor<i64>) outs(%0 : tensor<1xi64>) {
    ^bb0(%in: i64, %in_3: i64, %out: i64):
      %27 = arith.divsi %in, %in_3 : i64
      linalg.yield %27 : i64
    } -> tensor<1xi64>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg0 : tensor<1xi64>) outs(%0 : tensor<1xi64>) {
    ^bb0(%in: i64, %out: i64):
      %27 = arith.andi %in, %c15_i64 : i64
      linalg.yield %27 : i64
    } -> tensor<1xi64>
    %3 = tensor.empty() : tensor<1x1x4x16xi32>
    %4 = linalg.generic {indexing_maps = [#map6, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%1 : tensor<1xi64>) outs(%3 : tensor<1x1x4x16xi32>) {
    ^bb0(%in: i64, %out: i32):
      %27 = arith.index_cast %in : i64 to index
      %28 = linalg.index 2 : index
      %29 = linalg.index 3 : index
      %extracted = tensor.extract %arg1[%27, %c0, %28, %29] : tensor<2x1x4x16xi32>
      linalg.yield %extracted : i32
    } -> tensor<1x1x4x16xi32>
    %5 = tensor.empty() : tensor<1x1x16xf16>
    %6 = linalg.generic {indexing_maps = [#map8, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%1 : tensor<1xi64>) outs(%5 : tensor<1x1x16xf16>) {
    ^bb0(%in: i64, %out: f16):
      %27 = arith.index_cast %in : i64 to index
      %28 = linalg.index 2 : index
      %extracted = tensor.extract %arg2[%27, %c0, %28] : tensor<2x1x16xf16>
      linalg.yield %extracted : f16
    } -> tensor<1x1x16xf16>
    %7 = tensor.empty() : tensor<1x1x4x1xi64>
    %expanded = tensor.expand_shape %2 [[0, 1, 2]] output_shape [1, 1, 1] : tensor<1xi64> into tensor<1x1x1xi64>
    %8 = linalg.generic {indexing_maps = [#map10, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded : tensor<1x1x1xi64>) outs(%7 : tensor<1x1x4x1xi64>) {
    ^bb0(%in: i64, %out: i64):
      linalg.yield %in : i64
    } -> tensor<1x1x4x1xi64>
    %9 = tensor.empty() : tensor<1x1x4x1xi32>
    %10 = linalg.fill ins(%c0_i32 : i32) outs(%9 : tensor<1x1x4x1xi32>) -> tensor<1x1x4x1xi32>
    %11 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8 : tensor<1x1x4x1xi64>) outs(%10 : tensor<1x1x4x1xi32>) {
    ^bb0(%in: i64, %out: i32):
      %27 = linalg.index 2 : index
      %28 = arith.index_cast %in : i64 to index
      %29 = arith.cmpi slt, %28, %c16 : index
      cf.assert %29, "index must be smaller than dim size"
      %30 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %30, "index must be larger or equal to 0"
      %extracted = tensor.extract %4[%c0, %c0, %27, %28] : tensor<1x1x4x16xi32>
      linalg.yield %extracted : i32
    } -> tensor<1x1x4x1xi32>
    %12 = tensor.empty() : tensor<1x1x1xf16>
    %13 = linalg.fill ins(%cst : f16) outs(%12 : tensor<1x1x1xf16>) -> tensor<1x1x1xf16>
    %14 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded : tensor<1x1x1xi64>) outs(%13 : tensor<1x1x1xf16>) {
    ^bb0(%in: i64, %out: f16):
      %27 = arith.index_cast %in : i64 to index
      %28 = arith.cmpi slt, %27, %c16 : index
      cf.assert %28, "index must be smaller than dim size"
      %29 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %29, "index must be larger or equal to 0"
      %extracted = tensor.extract %6[%c0, %c0, %27] : tensor<1x1x16xf16>
      linalg.yield %extracted : f16
    } -> tensor<1x1x1xf16>
    %expanded_2 = tensor.expand_shape %11 [[0], [1], [2], [3, 4]] output_shape [1, 1, 4, 1, 1] : tensor<1x1x4x1xi32> into tensor<1x1x4x1x1xi32>
    %15 = tensor.empty() : tensor<8x1xi32>
    %16 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%cst_1 : tensor<8x1xi32>) outs(%15 : tensor<8x1xi32>) {
    ^bb0(%in: i32, %out: i32):
      %27 = arith.muli %in, %c4_i32 : i32
      linalg.yield %27 : i32
    } -> tensor<8x1xi32>
    %17 = tensor.empty() : tensor<1x1x4x8x1xi32>
    %18 = linalg.generic {indexing_maps = [#map11, #map12, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%expanded_2, %16 : tensor<1x1x4x1x1xi32>, tensor<8x1xi32>) outs(%17 : tensor<1x1x4x8x1xi32>) {
    ^bb0(%in: i32, %in_3: i32, %out: i32):
      %27 = arith.shrsi %in, %in_3 : i32
      linalg.yield %27 : i32
    } -> tensor<1x1x4x8x1xi32>
    %19 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%18 : tensor<1x1x4x8x1xi32>) outs(%17 : tensor<1x1x4x8x1xi32>) {
    ^bb0(%in: i32, %out: i32):
      %27 = arith.andi %in, %c15_i32 : i32
      linalg.yield %27 : i32
    } -> tensor<1x1x4x8x1xi32>
    %20 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%19 : tensor<1x1x4x8x1xi32>) outs(%17 : tensor<1x1x4x8x1xi32>) {
    ^bb0(%in: i32, %out: i32):
      %27 = arith.subi %in, %c8_i32 : i32
      linalg.yield %27 : i32
    } -> tensor<1x1x4x8x1xi32>
    %21 = tensor.empty() : tensor<1x1x4x8x1xf32>
    %22 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%20 : tensor<1x1x4x8x1xi32>) outs(%21 : tensor<1x1x4x8x1xf32>) {
    ^bb0(%in: i32, %out: f32):
      %27 = arith.sitofp %in : i32 to f32
      linalg.yield %27 : f32
    } -> tensor<1x1x4x8x1xf32>
    %23 = tensor.empty() : tensor<1x1x4x8x1xf16>
    %24 = linalg.generic {indexing_maps = [#map14, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%14 : tensor<1x1x1xf16>) outs(%23 : tensor<1x1x4x8x1xf16>) {
    ^bb0(%in: f16, %out: f16):
      linalg.yield %in : f16
    } -> tensor<1x1x4x8x1xf16>
    %25 = linalg.generic {indexing_maps = [#map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%24 : tensor<1x1x4x8x1xf16>) outs(%21 : tensor<1x1x4x8x1xf32>) {
    ^bb0(%in: f16, %out: f32):
      %27 = arith.extf %in : f16 to f32
      linalg.yield %27 : f32
    } -> tensor<1x1x4x8x1xf32>
    %26 = linalg.generic {indexing_maps = [#map13, #map13, #map13], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%22, %25 : tensor<1x1x4x8x1xf32>, tensor<1x1x4x8x1xf32>) outs(%21 : tensor<1x1x4x8x1xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %27 = arith.mulf %in, %in_3 : f32
      linalg.yield %27 : f32
    } -> tensor<1x1x4x8x1xf32>
    %collapsed = tensor.collapse_shape %26 [[0], [1, 2, 3, 4]] : tensor<1x1x4x8x1xf32> into tensor<1x32xf32>
    return %collapsed : tensor<1x32xf32>
  }
  func.func private @cosine_1(%arg0: tensor<1x8xf32>) -> tensor<1x8xf32> {
    %cst = arith.constant 0.001935307179586232 : f64
    %cst_0 = arith.constant 0.15915494309189535 : f64
    %cst_1 = arith.constant 6.281250e+00 : f32
    %0 = tensor.empty() : tensor<1x8xf32>
    %1 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.truncf %cst_0 : f64 to f32
      %9 = arith.mulf %in, %8 : f32
      linalg.yield %9 : f32
    } -> tensor<1x8xf32>
    %2 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%1 : tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = math.floor %in : f32
      linalg.yield %8 : f32
    } -> tensor<1x8xf32>
    %3 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%2 : tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.mulf %in, %cst_1 : f32
      linalg.yield %8 : f32
    } -> tensor<1x8xf32>
    %4 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%arg0, %3 : tensor<1x8xf32>, tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %8 = arith.subf %in, %in_2 : f32
      linalg.yield %8 : f32
    } -> tensor<1x8xf32>
    %5 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%2 : tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.truncf %cst : f64 to f32
      %9 = arith.mulf %in, %8 : f32
      linalg.yield %9 : f32
    } -> tensor<1x8xf32>
    %6 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%4, %5 : tensor<1x8xf32>, tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %8 = arith.subf %in, %in_2 : f32
      linalg.yield %8 : f32
    } -> tensor<1x8xf32>
    %7 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%6 : tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = math.cos %in : f32
      linalg.yield %8 : f32
    } -> tensor<1x8xf32>
    return %7 : tensor<1x8xf32>
  }
  func.func private @sine_1(%arg0: tensor<1x8xf32>) -> tensor<1x8xf32> {
    %cst = arith.constant 0.001935307179586232 : f64
    %cst_0 = arith.constant 0.15915494309189535 : f64
    %cst_1 = arith.constant 6.281250e+00 : f32
    %0 = tensor.empty() : tensor<1x8xf32>
    %1 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.truncf %cst_0 : f64 to f32
      %9 = arith.mulf %in, %8 : f32
      linalg.yield %9 : f32
    } -> tensor<1x8xf32>
    %2 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%1 : tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = math.floor %in : f32
      linalg.yield %8 : f32
    } -> tensor<1x8xf32>
    %3 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%2 : tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.mulf %in, %cst_1 : f32
      linalg.yield %8 : f32
    } -> tensor<1x8xf32>
    %4 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%arg0, %3 : tensor<1x8xf32>, tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %8 = arith.subf %in, %in_2 : f32
      linalg.yield %8 : f32
    } -> tensor<1x8xf32>
    %5 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%2 : tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = arith.truncf %cst : f64 to f32
      %9 = arith.mulf %in, %8 : f32
      linalg.yield %9 : f32
    } -> tensor<1x8xf32>
    %6 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%4, %5 : tensor<1x8xf32>, tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %8 = arith.subf %in, %in_2 : f32
      linalg.yield %8 : f32
    } -> tensor<1x8xf32>
    %7 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%6 : tensor<1x8xf32>) outs(%0 : tensor<1x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %8 = math.sin %in : f32
      linalg.yield %8 : f32
    } -> tensor<1x8xf32>
    return %7 : tensor<1x8xf32>
  }
  func.func private @rms_norm_4(%arg0: tensor<1x32xf32>, %arg1: tensor<32xf32>) -> tensor<1x32xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 9.9999999999999995E-7 : f64
    %cst_1 = arith.constant 3.200000e+01 : f32
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [1, 1, 32] : tensor<1x32xf32> into tensor<1x1x32xf32>
    %0 = tensor.empty() : tensor<1x1x32xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %expanded : tensor<1x1x32xf32>, tensor<1x1x32xf32>) outs(%0 : tensor<1x1x32xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x32xf32>
    %2 = tensor.empty() : tensor<1x1x1xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<1x1x1xf32>) -> tensor<1x1x1xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map15], iterator_types = ["parallel", "parallel", "reduction"]} ins(%1 : tensor<1x1x32xf32>) outs(%3 : tensor<1x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.addf %in, %out : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x1xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4 : tensor<1x1x1xf32>) outs(%2 : tensor<1x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.divf %in, %cst_1 : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x1xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%5 : tensor<1x1x1xf32>) outs(%2 : tensor<1x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.truncf %cst_0 : f64 to f32
      %11 = arith.addf %in, %10 : f32
      linalg.yield %11 : f32
    } -> tensor<1x1x1xf32>
    %7 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%6 : tensor<1x1x1xf32>) outs(%2 : tensor<1x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = math.rsqrt %in : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x1xf32>
    %8 = linalg.generic {indexing_maps = [#map9, #map15, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %7 : tensor<1x1x32xf32>, tensor<1x1x1xf32>) outs(%0 : tensor<1x1x32xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x32xf32>
    %9 = linalg.generic {indexing_maps = [#map9, #map16, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%8, %arg1 : tensor<1x1x32xf32>, tensor<32xf32>) outs(%0 : tensor<1x1x32xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x32xf32>
    %collapsed = tensor.collapse_shape %9 [[0], [1, 2]] : tensor<1x1x32xf32> into tensor<1x32xf32>
    return %collapsed : tensor<1x32xf32>
  }
  func.func private @linear_4(%arg0: tensor<1x32xf32>, %arg1: tensor<4x1x4x16xi32>, %arg2: tensor<4x1x16xf16>) -> tensor<1x64xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %c15_i32 = arith.constant 15 : i32
    %c8_i32 = arith.constant 8 : i32
    %c4_i32 = arith.constant 4 : i32
    %c12_i32 = arith.constant 12 : i32
    %c16_i32 = arith.constant 16 : i32
    %c20_i32 = arith.constant 20 : i32
    %c24_i32 = arith.constant 24 : i32
    %c28_i32 = arith.constant 28 : i32
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [1, 4, 8] : tensor<1x32xf32> into tensor<1x4x8xf32>
    %0 = tensor.empty() : tensor<4x1x4x16xi32>
    %1 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %2 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%1 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %3 = tensor.empty() : tensor<4x1x4x16xf32>
    %4 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%2 : tensor<4x1x4x16xi32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %extracted_slice = tensor.extract_slice %expanded[0, 0, 0] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %5 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%4, %extracted_slice : tensor<4x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %6 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c4_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %7 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%6 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %8 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%7 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %9 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8 : tensor<4x1x4x16xi32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %extracted_slice_0 = tensor.extract_slice %expanded[0, 0, 1] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %10 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%9, %extracted_slice_0 : tensor<4x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %11 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%5, %10 : tensor<4x1x4x16xf32>, tensor<4x1x4x16xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %12 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %13 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %14 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%13 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %15 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%14 : tensor<4x1x4x16xi32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %extracted_slice_1 = tensor.extract_slice %expanded[0, 0, 2] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %16 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%15, %extracted_slice_1 : tensor<4x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %17 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%11, %16 : tensor<4x1x4x16xf32>, tensor<4x1x4x16xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %18 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c12_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %19 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%18 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %20 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%19 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %21 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%20 : tensor<4x1x4x16xi32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %extracted_slice_2 = tensor.extract_slice %expanded[0, 0, 3] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %22 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%21, %extracted_slice_2 : tensor<4x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %23 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%17, %22 : tensor<4x1x4x16xf32>, tensor<4x1x4x16xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %24 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c16_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %25 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%24 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %26 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%25 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %27 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%26 : tensor<4x1x4x16xi32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %extracted_slice_3 = tensor.extract_slice %expanded[0, 0, 4] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %28 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%27, %extracted_slice_3 : tensor<4x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %29 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%23, %28 : tensor<4x1x4x16xf32>, tensor<4x1x4x16xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %30 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c20_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %31 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%30 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %32 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%31 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %33 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%32 : tensor<4x1x4x16xi32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %extracted_slice_4 = tensor.extract_slice %expanded[0, 0, 5] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %34 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%33, %extracted_slice_4 : tensor<4x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %35 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%29, %34 : tensor<4x1x4x16xf32>, tensor<4x1x4x16xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %36 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c24_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %37 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%36 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %38 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%37 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %39 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%38 : tensor<4x1x4x16xi32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %extracted_slice_5 = tensor.extract_slice %expanded[0, 0, 6] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %40 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%39, %extracted_slice_5 : tensor<4x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %41 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%35, %40 : tensor<4x1x4x16xf32>, tensor<4x1x4x16xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %42 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c28_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %43 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%42 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %44 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%43 : tensor<4x1x4x16xi32>) outs(%0 : tensor<4x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<4x1x4x16xi32>
    %45 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%44 : tensor<4x1x4x16xi32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %extracted_slice_6 = tensor.extract_slice %expanded[0, 0, 7] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %46 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%45, %extracted_slice_6 : tensor<4x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %47 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%41, %46 : tensor<4x1x4x16xf32>, tensor<4x1x4x16xf32>) outs(%3 : tensor<4x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x4x16xf32>
    %extracted_slice_7 = tensor.extract_slice %47[0, 0, 0, 0] [4, 1, 1, 16] [1, 1, 1, 1] : tensor<4x1x4x16xf32> to tensor<4x1x1x16xf32>
    %collapsed = tensor.collapse_shape %extracted_slice_7 [[0], [1, 2], [3]] : tensor<4x1x1x16xf32> into tensor<4x1x16xf32>
    %extracted_slice_8 = tensor.extract_slice %47[0, 0, 1, 0] [4, 1, 1, 16] [1, 1, 1, 1] : tensor<4x1x4x16xf32> to tensor<4x1x1x16xf32>
    %collapsed_9 = tensor.collapse_shape %extracted_slice_8 [[0], [1, 2], [3]] : tensor<4x1x1x16xf32> into tensor<4x1x16xf32>
    %48 = tensor.empty() : tensor<4x1x16xf32>
    %49 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%collapsed, %collapsed_9 : tensor<4x1x16xf32>, tensor<4x1x16xf32>) outs(%48 : tensor<4x1x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x16xf32>
    %extracted_slice_10 = tensor.extract_slice %47[0, 0, 2, 0] [4, 1, 1, 16] [1, 1, 1, 1] : tensor<4x1x4x16xf32> to tensor<4x1x1x16xf32>
    %collapsed_11 = tensor.collapse_shape %extracted_slice_10 [[0], [1, 2], [3]] : tensor<4x1x1x16xf32> into tensor<4x1x16xf32>
    %50 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%49, %collapsed_11 : tensor<4x1x16xf32>, tensor<4x1x16xf32>) outs(%48 : tensor<4x1x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x16xf32>
    %extracted_slice_12 = tensor.extract_slice %47[0, 0, 3, 0] [4, 1, 1, 16] [1, 1, 1, 1] : tensor<4x1x4x16xf32> to tensor<4x1x1x16xf32>
    %collapsed_13 = tensor.collapse_shape %extracted_slice_12 [[0], [1, 2], [3]] : tensor<4x1x1x16xf32> into tensor<4x1x16xf32>
    %51 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%50, %collapsed_13 : tensor<4x1x16xf32>, tensor<4x1x16xf32>) outs(%48 : tensor<4x1x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x16xf32>
    %52 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg2 : tensor<4x1x16xf16>) outs(%48 : tensor<4x1x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %57 = arith.extf %in : f16 to f32
      linalg.yield %57 : f32
    } -> tensor<4x1x16xf32>
    %53 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%51, %52 : tensor<4x1x16xf32>, tensor<4x1x16xf32>) outs(%48 : tensor<4x1x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<4x1x16xf32>
    %54 = tensor.empty() : tensor<4x16xf32>
    %55 = linalg.fill ins(%cst : f32) outs(%54 : tensor<4x16xf32>) -> tensor<4x16xf32>
    %56 = linalg.generic {indexing_maps = [#map9, #map25], iterator_types = ["parallel", "reduction", "parallel"]} ins(%53 : tensor<4x1x16xf32>) outs(%55 : tensor<4x16xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = arith.addf %in, %out : f32
      linalg.yield %57 : f32
    } -> tensor<4x16xf32>
    %collapsed_14 = tensor.collapse_shape %56 [[0, 1]] : tensor<4x16xf32> into tensor<64xf32>
    %expanded_15 = tensor.expand_shape %collapsed_14 [[0, 1]] output_shape [1, 64] : tensor<64xf32> into tensor<1x64xf32>
    return %expanded_15 : tensor<1x64xf32>
  }
  func.func private @columns_3(%arg0: tensor<1x64xf32>) -> tensor<1x32xf32> {
    %extracted_slice = tensor.extract_slice %arg0[0, 0] [1, 32] [1, 1] : tensor<1x64xf32> to tensor<1x32xf32>
    return %extracted_slice : tensor<1x32xf32>
  }
  func.func private @columns_4(%arg0: tensor<1x64xf32>) -> tensor<1x16xf32> {
    %extracted_slice = tensor.extract_slice %arg0[0, 32] [1, 16] [1, 1] : tensor<1x64xf32> to tensor<1x16xf32>
    return %extracted_slice : tensor<1x16xf32>
  }
  func.func private @columns_5(%arg0: tensor<1x64xf32>) -> tensor<1x16xf32> {
    %extracted_slice = tensor.extract_slice %arg0[0, 48] [1, 16] [1, 1] : tensor<1x64xf32> to tensor<1x16xf32>
    return %extracted_slice : tensor<1x16xf32>
  }
  func.func private @rms_norm_5(%arg0: tensor<1x16xf32>, %arg1: tensor<16xf32>) -> tensor<1x16xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 9.9999999999999995E-7 : f64
    %cst_1 = arith.constant 1.600000e+01 : f32
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [1, 1, 16] : tensor<1x16xf32> into tensor<1x1x16xf32>
    %0 = tensor.empty() : tensor<1x1x16xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %expanded : tensor<1x1x16xf32>, tensor<1x1x16xf32>) outs(%0 : tensor<1x1x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x16xf32>
    %2 = tensor.empty() : tensor<1x1x1xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<1x1x1xf32>) -> tensor<1x1x1xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map15], iterator_types = ["parallel", "parallel", "reduction"]} ins(%1 : tensor<1x1x16xf32>) outs(%3 : tensor<1x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.addf %in, %out : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x1xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4 : tensor<1x1x1xf32>) outs(%2 : tensor<1x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.divf %in, %cst_1 : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x1xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%5 : tensor<1x1x1xf32>) outs(%2 : tensor<1x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.truncf %cst_0 : f64 to f32
      %11 = arith.addf %in, %10 : f32
      linalg.yield %11 : f32
    } -> tensor<1x1x1xf32>
    %7 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%6 : tensor<1x1x1xf32>) outs(%2 : tensor<1x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = math.rsqrt %in : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x1xf32>
    %8 = linalg.generic {indexing_maps = [#map9, #map15, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %7 : tensor<1x1x16xf32>, tensor<1x1x1xf32>) outs(%0 : tensor<1x1x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x16xf32>
    %9 = linalg.generic {indexing_maps = [#map9, #map16, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%8, %arg1 : tensor<1x1x16xf32>, tensor<16xf32>) outs(%0 : tensor<1x1x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<1x1x16xf32>
    %collapsed = tensor.collapse_shape %9 [[0], [1, 2]] : tensor<1x1x16xf32> into tensor<1x16xf32>
    return %collapsed : tensor<1x16xf32>
  }
  func.func private @rotary_2(%arg0: tensor<1x16xf32>, %arg1: tensor<1x8xf32>, %arg2: tensor<1x8xf32>) -> tensor<1x16xf32> {
    %expanded = tensor.expand_shape %arg1 [[0], [1, 2]] output_shape [1, 1, 8] : tensor<1x8xf32> into tensor<1x1x8xf32>
    %expanded_0 = tensor.expand_shape %arg2 [[0], [1, 2]] output_shape [1, 1, 8] : tensor<1x8xf32> into tensor<1x1x8xf32>
    %expanded_1 = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [1, 1, 16] : tensor<1x16xf32> into tensor<1x1x16xf32>
    %extracted_slice = tensor.extract_slice %expanded_1[0, 0, 0] [1, 1, 8] [1, 1, 1] : tensor<1x1x16xf32> to tensor<1x1x8xf32>
    %extracted_slice_2 = tensor.extract_slice %expanded_1[0, 0, 8] [1, 1, 8] [1, 1, 1] : tensor<1x1x16xf32> to tensor<1x1x8xf32>
    %0 = tensor.empty() : tensor<1x1x8xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice, %expanded : tensor<1x1x8xf32>, tensor<1x1x8xf32>) outs(%0 : tensor<1x1x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.mulf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x1x8xf32>
    %2 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_2, %expanded_0 : tensor<1x1x8xf32>, tensor<1x1x8xf32>) outs(%0 : tensor<1x1x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.mulf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x1x8xf32>
    %3 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%1, %2 : tensor<1x1x8xf32>, tensor<1x1x8xf32>) outs(%0 : tensor<1x1x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.subf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x1x8xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_2, %expanded : tensor<1x1x8xf32>, tensor<1x1x8xf32>) outs(%0 : tensor<1x1x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.mulf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x1x8xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice, %expanded_0 : tensor<1x1x8xf32>, tensor<1x1x8xf32>) outs(%0 : tensor<1x1x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.mulf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x1x8xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4, %5 : tensor<1x1x8xf32>, tensor<1x1x8xf32>) outs(%0 : tensor<1x1x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.addf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x1x8xf32>
    %concat = tensor.concat dim(2) %3, %6 : (tensor<1x1x8xf32>, tensor<1x1x8xf32>) -> tensor<1x1x16xf32>
    %collapsed = tensor.collapse_shape %concat [[0], [1, 2]] : tensor<1x1x16xf32> into tensor<1x16xf32>
    return %collapsed : tensor<1x16xf32>
  }
  func.func private @store_kv_1(%arg0: tensor<1x16xf32>, %arg1: tensor<1x16xf32>, %arg2: tensor<1x1x?x16xf16>, %arg3: tensor<1x1x?x16xf16>, %arg4: tensor<?xi64>) -> (tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>) {
    %c0_i64 = arith.constant 0 : i64
    %c1_i64 = arith.constant 1 : i64
    %c2 = arith.constant 2 : index
    %c0 = arith.constant 0 : index
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [1, 1, 16] : tensor<1x16xf32> into tensor<1x1x16xf32>
    %0 = tensor.empty() : tensor<1x1x16xf16>
    %1 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded : tensor<1x1x16xf32>) outs(%0 : tensor<1x1x16xf16>) {
    ^bb0(%in: f32, %out: f16):
      %18 = arith.truncf %in : f32 to f16
      linalg.yield %18 : f16
    } -> tensor<1x1x16xf16>
    %transposed = linalg.transpose ins(%1 : tensor<1x1x16xf16>) outs(%0 : tensor<1x1x16xf16>) permutation = [1, 0, 2] 
    %expanded_0 = tensor.expand_shape %transposed [[0, 1], [2], [3]] output_shape [1, 1, 1, 16] : tensor<1x1x16xf16> into tensor<1x1x1x16xf16>
    %dim = tensor.dim %arg4, %c0 : tensor<?xi64>
    %2 = arith.index_cast %dim : index to i64
    %3 = arith.subi %2, %c1_i64 : i64
    %dim_1 = tensor.dim %arg2, %c2 : tensor<1x1x?x16xf16>
    %4 = arith.index_cast %dim_1 : index to i64
    %5 = arith.addi %3, %4 : i64
    %6 = arith.cmpi sge, %3, %c0_i64 : i64
    %7 = arith.select %6, %3, %5 : i64
    %8 = arith.maxsi %7, %c0_i64 : i64
    %9 = arith.minsi %8, %4 : i64
    %10 = arith.index_cast %9 : i64 to index
    %inserted_slice = tensor.insert_slice %expanded_0 into %arg2[0, 0, %10, 0] [1, 1, 1, 16] [1, 1, 1, 1] : tensor<1x1x1x16xf16> into tensor<1x1x?x16xf16>
    %expanded_2 = tensor.expand_shape %arg1 [[0], [1, 2]] output_shape [1, 1, 16] : tensor<1x16xf32> into tensor<1x1x16xf32>
    %11 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded_2 : tensor<1x1x16xf32>) outs(%0 : tensor<1x1x16xf16>) {
    ^bb0(%in: f32, %out: f16):
      %18 = arith.truncf %in : f32 to f16
      linalg.yield %18 : f16
    } -> tensor<1x1x16xf16>
    %transposed_3 = linalg.transpose ins(%11 : tensor<1x1x16xf16>) outs(%0 : tensor<1x1x16xf16>) permutation = [1, 0, 2] 
    %expanded_4 = tensor.expand_shape %transposed_3 [[0, 1], [2], [3]] output_shape [1, 1, 1, 16] : tensor<1x1x16xf16> into tensor<1x1x1x16xf16>
    %dim_5 = tensor.dim %arg3, %c2 : tensor<1x1x?x16xf16>
    %12 = arith.index_cast %dim_5 : index to i64
    %13 = arith.addi %3, %12 : i64
    %14 = arith.select %6, %3, %13 : i64
    %15 = arith.maxsi %14, %c0_i64 : i64
    %16 = arith.minsi %15, %12 : i64
    %17 = arith.index_cast %16 : i64 to index
    %inserted_slice_6 = tensor.insert_slice %expanded_4 into %arg3[0, 0, %17, 0] [1, 1, 1, 16] [1, 1, 1, 1] : tensor<1x1x1x16xf16> into tensor<1x1x?x16xf16>
    return %inserted_slice, %inserted_slice_6 : tensor<1x1x?x16xf16>, tensor<1x1x?x16xf16>
  }
  func.func private @rms_norm_6(%arg0: tensor<1x32xf32>, %arg1: tensor<16xf32>) -> tensor<1x32xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 9.9999999999999995E-7 : f64
    %cst_1 = arith.constant 1.600000e+01 : f32
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [1, 2, 16] : tensor<1x32xf32> into tensor<1x2x16xf32>
    %0 = tensor.empty() : tensor<1x2x16xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %expanded : tensor<1x2x16xf32>, tensor<1x2x16xf32>) outs(%0 : tensor<1x2x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<1x2x16xf32>
    %2 = tensor.empty() : tensor<1x2x1xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<1x2x1xf32>) -> tensor<1x2x1xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map15], iterator_types = ["parallel", "parallel", "reduction"]} ins(%1 : tensor<1x2x16xf32>) outs(%3 : tensor<1x2x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.addf %in, %out : f32
      linalg.yield %10 : f32
    } -> tensor<1x2x1xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4 : tensor<1x2x1xf32>) outs(%2 : tensor<1x2x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.divf %in, %cst_1 : f32
      linalg.yield %10 : f32
    } -> tensor<1x2x1xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%5 : tensor<1x2x1xf32>) outs(%2 : tensor<1x2x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = arith.truncf %cst_0 : f64 to f32
      %11 = arith.addf %in, %10 : f32
      linalg.yield %11 : f32
    } -> tensor<1x2x1xf32>
    %7 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%6 : tensor<1x2x1xf32>) outs(%2 : tensor<1x2x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %10 = math.rsqrt %in : f32
      linalg.yield %10 : f32
    } -> tensor<1x2x1xf32>
    %8 = linalg.generic {indexing_maps = [#map9, #map15, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded, %7 : tensor<1x2x16xf32>, tensor<1x2x1xf32>) outs(%0 : tensor<1x2x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<1x2x16xf32>
    %9 = linalg.generic {indexing_maps = [#map9, #map16, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%8, %arg1 : tensor<1x2x16xf32>, tensor<16xf32>) outs(%0 : tensor<1x2x16xf32>) {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %10 = arith.mulf %in, %in_2 : f32
      linalg.yield %10 : f32
    } -> tensor<1x2x16xf32>
    %collapsed = tensor.collapse_shape %9 [[0], [1, 2]] : tensor<1x2x16xf32> into tensor<1x32xf32>
    return %collapsed : tensor<1x32xf32>
  }
  func.func private @rotary_3(%arg0: tensor<1x32xf32>, %arg1: tensor<1x8xf32>, %arg2: tensor<1x8xf32>) -> tensor<1x32xf32> {
    %expanded = tensor.expand_shape %arg1 [[0], [1, 2]] output_shape [1, 1, 8] : tensor<1x8xf32> into tensor<1x1x8xf32>
    %expanded_0 = tensor.expand_shape %arg2 [[0], [1, 2]] output_shape [1, 1, 8] : tensor<1x8xf32> into tensor<1x1x8xf32>
    %expanded_1 = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [1, 2, 16] : tensor<1x32xf32> into tensor<1x2x16xf32>
    %extracted_slice = tensor.extract_slice %expanded_1[0, 0, 0] [1, 2, 8] [1, 1, 1] : tensor<1x2x16xf32> to tensor<1x2x8xf32>
    %extracted_slice_2 = tensor.extract_slice %expanded_1[0, 0, 8] [1, 2, 8] [1, 1, 1] : tensor<1x2x16xf32> to tensor<1x2x8xf32>
    %0 = tensor.empty() : tensor<1x2x8xf32>
    %1 = linalg.generic {indexing_maps = [#map9, #map18, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice, %expanded : tensor<1x2x8xf32>, tensor<1x1x8xf32>) outs(%0 : tensor<1x2x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.mulf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x2x8xf32>
    %2 = linalg.generic {indexing_maps = [#map9, #map18, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_2, %expanded_0 : tensor<1x2x8xf32>, tensor<1x1x8xf32>) outs(%0 : tensor<1x2x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.mulf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x2x8xf32>
    %3 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%1, %2 : tensor<1x2x8xf32>, tensor<1x2x8xf32>) outs(%0 : tensor<1x2x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.subf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x2x8xf32>
    %4 = linalg.generic {indexing_maps = [#map9, #map18, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_2, %expanded : tensor<1x2x8xf32>, tensor<1x1x8xf32>) outs(%0 : tensor<1x2x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.mulf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x2x8xf32>
    %5 = linalg.generic {indexing_maps = [#map9, #map18, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice, %expanded_0 : tensor<1x2x8xf32>, tensor<1x1x8xf32>) outs(%0 : tensor<1x2x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.mulf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x2x8xf32>
    %6 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4, %5 : tensor<1x2x8xf32>, tensor<1x2x8xf32>) outs(%0 : tensor<1x2x8xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %7 = arith.addf %in, %in_3 : f32
      linalg.yield %7 : f32
    } -> tensor<1x2x8xf32>
    %concat = tensor.concat dim(2) %3, %6 : (tensor<1x2x8xf32>, tensor<1x2x8xf32>) -> tensor<1x2x16xf32>
    %collapsed = tensor.collapse_shape %concat [[0], [1, 2]] : tensor<1x2x16xf32> into tensor<1x32xf32>
    return %collapsed : tensor<1x32xf32>
  }
  func.func private @attention_1(%arg0: tensor<1x32xf32>, %arg1: tensor<1x1x?x16xf16>, %arg2: tensor<1x1x?x16xf16>, %arg3: tensor<?xi64>, %arg4: tensor<1xi64>) -> tensor<1x32xf32> {
    %c0_i64 = arith.constant 0 : i64
    %c0 = arith.constant 0 : index
    %c-1 = arith.constant -1 : index
    %c2 = arith.constant 2 : index
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense<-1.000000e+30> : tensor<f32>
    %cst_2 = arith.constant 2.500000e-01 : f32
    %dim = tensor.dim %arg1, %c2 : tensor<1x1x?x16xf16>
    %extracted_slice = tensor.extract_slice %arg1[0, 0, 0, 0] [1, 1, %dim, 16] [1, 1, 1, 1] : tensor<1x1x?x16xf16> to tensor<1x1x?x16xf16>
    %collapsed = tensor.collapse_shape %extracted_slice [[0, 1], [2], [3]] : tensor<1x1x?x16xf16> into tensor<1x?x16xf16>
    %dim_3 = tensor.dim %arg3, %c0 : tensor<?xi64>
    %0 = arith.index_cast %dim : index to i64
    %1 = arith.minsi %0, %c0_i64 : i64
    %2 = arith.index_cast %1 : i64 to index
    %3 = arith.cmpi slt, %dim_3, %c0 : index
    %4 = arith.addi %dim_3, %dim : index
    %5 = arith.select %3, %4, %dim_3 : index
    %6 = arith.cmpi slt, %5, %c0 : index
    %7 = arith.select %6, %c-1, %5 : index
    %8 = arith.minsi %7, %dim : index
    %9 = arith.subi %8, %2 : index
    %10 = arith.maxsi %9, %c0 : index
    %extracted_slice_4 = tensor.extract_slice %collapsed[0, %2, 0] [1, %10, 16] [1, 1, 1] : tensor<1x?x16xf16> to tensor<1x?x16xf16>
    %11 = tensor.empty(%10) : tensor<1x?x16xf32>
    %12 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_4 : tensor<1x?x16xf16>) outs(%11 : tensor<1x?x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %55 = arith.extf %in : f16 to f32
      linalg.yield %55 : f32
    } -> tensor<1x?x16xf32>
    %dim_5 = tensor.dim %arg2, %c2 : tensor<1x1x?x16xf16>
    %extracted_slice_6 = tensor.extract_slice %arg2[0, 0, 0, 0] [1, 1, %dim_5, 16] [1, 1, 1, 1] : tensor<1x1x?x16xf16> to tensor<1x1x?x16xf16>
    %collapsed_7 = tensor.collapse_shape %extracted_slice_6 [[0, 1], [2], [3]] : tensor<1x1x?x16xf16> into tensor<1x?x16xf16>
    %13 = arith.index_cast %dim_5 : index to i64
    %14 = arith.minsi %13, %c0_i64 : i64
    %15 = arith.index_cast %14 : i64 to index
    %16 = arith.addi %dim_3, %dim_5 : index
    %17 = arith.select %3, %16, %dim_3 : index
    %18 = arith.cmpi slt, %17, %c0 : index
    %19 = arith.select %18, %c-1, %17 : index
    %20 = arith.minsi %19, %dim_5 : index
    %21 = arith.subi %20, %15 : index
    %22 = arith.maxsi %21, %c0 : index
    %extracted_slice_8 = tensor.extract_slice %collapsed_7[0, %15, 0] [1, %22, 16] [1, 1, 1] : tensor<1x?x16xf16> to tensor<1x?x16xf16>
    %23 = tensor.empty(%22) : tensor<1x?x16xf32>
    %24 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_8 : tensor<1x?x16xf16>) outs(%23 : tensor<1x?x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %55 = arith.extf %in : f16 to f32
      linalg.yield %55 : f32
    } -> tensor<1x?x16xf32>
    %expanded = tensor.expand_shape %arg4 [[0, 1]] output_shape [1, 1] : tensor<1xi64> into tensor<1x1xi64>
    %25 = tensor.empty(%dim_3) : tensor<1x?xi64>
    %26 = linalg.generic {indexing_maps = [#map1, #map2, #map3], iterator_types = ["parallel", "parallel"]} ins(%expanded, %arg3 : tensor<1x1xi64>, tensor<?xi64>) outs(%25 : tensor<1x?xi64>) {
    ^bb0(%in: i64, %in_19: i64, %out: i64):
      %55 = arith.subi %in, %in_19 : i64
      linalg.yield %55 : i64
    } -> tensor<1x?xi64>
    %27 = tensor.empty(%dim_3) : tensor<1x?xi1>
    %28 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%26 : tensor<1x?xi64>) outs(%27 : tensor<1x?xi1>) {
    ^bb0(%in: i64, %out: i1):
      %55 = arith.cmpi sge, %in, %c0_i64 : i64
      linalg.yield %55 : i1
    } -> tensor<1x?xi1>
    %29 = tensor.empty() : tensor<1x32xf32>
    %30 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<1x32xf32>) outs(%29 : tensor<1x32xf32>) {
    ^bb0(%in: f32, %out: f32):
      %55 = arith.mulf %in, %cst_2 : f32
      linalg.yield %55 : f32
    } -> tensor<1x32xf32>
    %expanded_9 = tensor.expand_shape %30 [[0], [1, 2, 3]] output_shape [1, 1, 2, 16] : tensor<1x32xf32> into tensor<1x1x2x16xf32>
    %31 = tensor.empty() : tensor<1x1x2x16xf32>
    %transposed = linalg.transpose ins(%expanded_9 : tensor<1x1x2x16xf32>) outs(%31 : tensor<1x1x2x16xf32>) permutation = [1, 0, 2, 3] 
    %collapsed_10 = tensor.collapse_shape %transposed [[0], [1, 2], [3]] : tensor<1x1x2x16xf32> into tensor<1x2x16xf32>
    %32 = tensor.empty(%10) : tensor<1x16x?xf32>
    %transposed_11 = linalg.transpose ins(%12 : tensor<1x?x16xf32>) outs(%32 : tensor<1x16x?xf32>) permutation = [0, 2, 1] 
    %33 = tensor.empty(%10) : tensor<1x2x?xf32>
    %34 = linalg.fill ins(%cst : f32) outs(%33 : tensor<1x2x?xf32>) -> tensor<1x2x?xf32>
    %35 = linalg.batch_matmul ins(%collapsed_10, %transposed_11 : tensor<1x2x16xf32>, tensor<1x16x?xf32>) outs(%34 : tensor<1x2x?xf32>) -> tensor<1x2x?xf32>
    %expanded_12 = tensor.expand_shape %35 [[0], [1, 2], [3]] output_shape [1, 1, 2, %10] : tensor<1x2x?xf32> into tensor<1x1x2x?xf32>
    %expanded_13 = tensor.expand_shape %28 [[0], [1, 2]] output_shape [1, 1, %dim_3] : tensor<1x?xi1> into tensor<1x1x?xi1>
    %36 = tensor.empty(%dim_3) : tensor<1x1x2x?xf32>
    %37 = linalg.generic {indexing_maps = [#map20, #map7, #map21, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_13, %expanded_12, %cst_1 : tensor<1x1x?xi1>, tensor<1x1x2x?xf32>, tensor<f32>) outs(%36 : tensor<1x1x2x?xf32>) {
    ^bb0(%in: i1, %in_19: f32, %in_20: f32, %out: f32):
      %55 = arith.select %in, %in_19, %in_20 : f32
      linalg.yield %55 : f32
    } -> tensor<1x1x2x?xf32>
    %38 = tensor.empty() : tensor<1x1x2xi64>
    %39 = linalg.fill ins(%c0_i64 : i64) outs(%38 : tensor<1x1x2xi64>) -> tensor<1x1x2xi64>
    %40 = tensor.empty() : tensor<1x1x2xf32>
    %41 = linalg.fill ins(%cst_0 : f32) outs(%40 : tensor<1x1x2xf32>) -> tensor<1x1x2xf32>
    %42:2 = linalg.generic {indexing_maps = [#map7, #map22, #map22], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%37 : tensor<1x1x2x?xf32>) outs(%41, %39 : tensor<1x1x2xf32>, tensor<1x1x2xi64>) {
    ^bb0(%in: f32, %out: f32, %out_19: i64):
      %55 = linalg.index 3 : index
      %56 = arith.index_cast %55 : index to i64
      %57 = arith.maximumf %in, %out : f32
      %58 = arith.cmpf ogt, %in, %out : f32
      %59 = arith.select %58, %56, %out_19 : i64
      linalg.yield %57, %59 : f32, i64
    } -> (tensor<1x1x2xf32>, tensor<1x1x2xi64>)
    %expanded_14 = tensor.expand_shape %42#0 [[0], [1], [2, 3]] output_shape [1, 1, 2, 1] : tensor<1x1x2xf32> into tensor<1x1x2x1xf32>
    %43 = linalg.generic {indexing_maps = [#map7, #map23, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%37, %expanded_14 : tensor<1x1x2x?xf32>, tensor<1x1x2x1xf32>) outs(%36 : tensor<1x1x2x?xf32>) {
    ^bb0(%in: f32, %in_19: f32, %out: f32):
      %55 = arith.subf %in, %in_19 : f32
      linalg.yield %55 : f32
    } -> tensor<1x1x2x?xf32>
    %44 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%43 : tensor<1x1x2x?xf32>) outs(%36 : tensor<1x1x2x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %55 = math.exp %in : f32
      linalg.yield %55 : f32
    } -> tensor<1x1x2x?xf32>
    %45 = tensor.empty() : tensor<1x1x2x1xf32>
    %46 = linalg.fill ins(%cst : f32) outs(%45 : tensor<1x1x2x1xf32>) -> tensor<1x1x2x1xf32>
    %47 = linalg.generic {indexing_maps = [#map7, #map23], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%44 : tensor<1x1x2x?xf32>) outs(%46 : tensor<1x1x2x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %55 = arith.addf %in, %out : f32
      linalg.yield %55 : f32
    } -> tensor<1x1x2x1xf32>
    %48 = linalg.generic {indexing_maps = [#map7, #map23, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%44, %47 : tensor<1x1x2x?xf32>, tensor<1x1x2x1xf32>) outs(%36 : tensor<1x1x2x?xf32>) {
    ^bb0(%in: f32, %in_19: f32, %out: f32):
      %55 = arith.divf %in, %in_19 : f32
      linalg.yield %55 : f32
    } -> tensor<1x1x2x?xf32>
    %collapsed_15 = tensor.collapse_shape %48 [[0], [1, 2], [3]] : tensor<1x1x2x?xf32> into tensor<1x2x?xf32>
    %49 = arith.index_cast %dim_3 : index to i64
    %50 = arith.index_cast %22 : index to i64
    %51 = arith.cmpi eq, %49, %50 : i64
    cf.assert %51, "mismatching contracting dimension"
    %52 = tensor.empty() : tensor<1x2x16xf32>
    %53 = linalg.fill ins(%cst : f32) outs(%52 : tensor<1x2x16xf32>) -> tensor<1x2x16xf32>
    %54 = linalg.batch_matmul ins(%collapsed_15, %24 : tensor<1x2x?xf32>, tensor<1x?x16xf32>) outs(%53 : tensor<1x2x16xf32>) -> tensor<1x2x16xf32>
    %expanded_16 = tensor.expand_shape %54 [[0], [1, 2], [3]] output_shape [1, 1, 2, 16] : tensor<1x2x16xf32> into tensor<1x1x2x16xf32>
    %transposed_17 = linalg.transpose ins(%expanded_16 : tensor<1x1x2x16xf32>) outs(%31 : tensor<1x1x2x16xf32>) permutation = [1, 0, 2, 3] 
    %collapsed_18 = tensor.collapse_shape %transposed_17 [[0], [1, 2, 3]] : tensor<1x1x2x16xf32> into tensor<1x32xf32>
    return %collapsed_18 : tensor<1x32xf32>
  }
  func.func private @linear_5(%arg0: tensor<1x32xf32>, %arg1: tensor<2x1x4x16xi32>, %arg2: tensor<2x1x16xf16>) -> tensor<1x32xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %c15_i32 = arith.constant 15 : i32
    %c8_i32 = arith.constant 8 : i32
    %c4_i32 = arith.constant 4 : i32
    %c12_i32 = arith.constant 12 : i32
    %c16_i32 = arith.constant 16 : i32
    %c20_i32 = arith.constant 20 : i32
    %c24_i32 = arith.constant 24 : i32
    %c28_i32 = arith.constant 28 : i32
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [1, 4, 8] : tensor<1x32xf32> into tensor<1x4x8xf32>
    %0 = tensor.empty() : tensor<2x1x4x16xi32>
    %1 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %2 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%1 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %3 = tensor.empty() : tensor<2x1x4x16xf32>
    %4 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%2 : tensor<2x1x4x16xi32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %extracted_slice = tensor.extract_slice %expanded[0, 0, 0] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %5 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%4, %extracted_slice : tensor<2x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %6 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c4_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %7 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%6 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %8 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%7 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %9 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8 : tensor<2x1x4x16xi32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %extracted_slice_0 = tensor.extract_slice %expanded[0, 0, 1] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %10 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%9, %extracted_slice_0 : tensor<2x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %11 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%5, %10 : tensor<2x1x4x16xf32>, tensor<2x1x4x16xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %12 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %13 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %14 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%13 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %15 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%14 : tensor<2x1x4x16xi32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %extracted_slice_1 = tensor.extract_slice %expanded[0, 0, 2] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %16 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%15, %extracted_slice_1 : tensor<2x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %17 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%11, %16 : tensor<2x1x4x16xf32>, tensor<2x1x4x16xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %18 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c12_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %19 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%18 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %20 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%19 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %21 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%20 : tensor<2x1x4x16xi32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %extracted_slice_2 = tensor.extract_slice %expanded[0, 0, 3] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %22 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%21, %extracted_slice_2 : tensor<2x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %23 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%17, %22 : tensor<2x1x4x16xf32>, tensor<2x1x4x16xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %24 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c16_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %25 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%24 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %26 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%25 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %27 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%26 : tensor<2x1x4x16xi32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %extracted_slice_3 = tensor.extract_slice %expanded[0, 0, 4] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %28 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%27, %extracted_slice_3 : tensor<2x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %29 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%23, %28 : tensor<2x1x4x16xf32>, tensor<2x1x4x16xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %30 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c20_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %31 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%30 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %32 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%31 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %33 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%32 : tensor<2x1x4x16xi32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %extracted_slice_4 = tensor.extract_slice %expanded[0, 0, 5] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %34 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%33, %extracted_slice_4 : tensor<2x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %35 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%29, %34 : tensor<2x1x4x16xf32>, tensor<2x1x4x16xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %36 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c24_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %37 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%36 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %38 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%37 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %39 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%38 : tensor<2x1x4x16xi32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %extracted_slice_5 = tensor.extract_slice %expanded[0, 0, 6] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %40 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%39, %extracted_slice_5 : tensor<2x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %41 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%35, %40 : tensor<2x1x4x16xf32>, tensor<2x1x4x16xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %42 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.shrsi %in, %c28_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %43 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%42 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.andi %in, %c15_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %44 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%43 : tensor<2x1x4x16xi32>) outs(%0 : tensor<2x1x4x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %57 = arith.subi %in, %c8_i32 : i32
      linalg.yield %57 : i32
    } -> tensor<2x1x4x16xi32>
    %45 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%44 : tensor<2x1x4x16xi32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %57 = arith.sitofp %in : i32 to f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %extracted_slice_6 = tensor.extract_slice %expanded[0, 0, 7] [1, 4, 1] [1, 1, 1] : tensor<1x4x8xf32> to tensor<1x4x1xf32>
    %46 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%45, %extracted_slice_6 : tensor<2x1x4x16xf32>, tensor<1x4x1xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %47 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%41, %46 : tensor<2x1x4x16xf32>, tensor<2x1x4x16xf32>) outs(%3 : tensor<2x1x4x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x4x16xf32>
    %extracted_slice_7 = tensor.extract_slice %47[0, 0, 0, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x4x16xf32> to tensor<2x1x1x16xf32>
    %collapsed = tensor.collapse_shape %extracted_slice_7 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %extracted_slice_8 = tensor.extract_slice %47[0, 0, 1, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x4x16xf32> to tensor<2x1x1x16xf32>
    %collapsed_9 = tensor.collapse_shape %extracted_slice_8 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %48 = tensor.empty() : tensor<2x1x16xf32>
    %49 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%collapsed, %collapsed_9 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%48 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x16xf32>
    %extracted_slice_10 = tensor.extract_slice %47[0, 0, 2, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x4x16xf32> to tensor<2x1x1x16xf32>
    %collapsed_11 = tensor.collapse_shape %extracted_slice_10 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %50 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%49, %collapsed_11 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%48 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x16xf32>
    %extracted_slice_12 = tensor.extract_slice %47[0, 0, 3, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x4x16xf32> to tensor<2x1x1x16xf32>
    %collapsed_13 = tensor.collapse_shape %extracted_slice_12 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %51 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%50, %collapsed_13 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%48 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.addf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x16xf32>
    %52 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg2 : tensor<2x1x16xf16>) outs(%48 : tensor<2x1x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %57 = arith.extf %in : f16 to f32
      linalg.yield %57 : f32
    } -> tensor<2x1x16xf32>
    %53 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%51, %52 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%48 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_16: f32, %out: f32):
      %57 = arith.mulf %in, %in_16 : f32
      linalg.yield %57 : f32
    } -> tensor<2x1x16xf32>
    %54 = tensor.empty() : tensor<2x16xf32>
    %55 = linalg.fill ins(%cst : f32) outs(%54 : tensor<2x16xf32>) -> tensor<2x16xf32>
    %56 = linalg.generic {indexing_maps = [#map9, #map25], iterator_types = ["parallel", "reduction", "parallel"]} ins(%53 : tensor<2x1x16xf32>) outs(%55 : tensor<2x16xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = arith.addf %in, %out : f32
      linalg.yield %57 : f32
    } -> tensor<2x16xf32>
    %collapsed_14 = tensor.collapse_shape %56 [[0, 1]] : tensor<2x16xf32> into tensor<32xf32>
    %expanded_15 = tensor.expand_shape %collapsed_14 [[0, 1]] output_shape [1, 32] : tensor<32xf32> into tensor<1x32xf32>
    return %expanded_15 : tensor<1x32xf32>
  }
  func.func private @gate_1(%arg0: tensor<1x64xf32>) -> tensor<1x32xf32> {
    %cst = arith.constant 1.000000e+00 : f32
    %extracted_slice = tensor.extract_slice %arg0[0, 0] [1, 32] [1, 1] : tensor<1x64xf32> to tensor<1x32xf32>
    %extracted_slice_0 = tensor.extract_slice %arg0[0, 32] [1, 32] [1, 1] : tensor<1x64xf32> to tensor<1x32xf32>
    %0 = tensor.empty() : tensor<1x32xf32>
    %1 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%extracted_slice : tensor<1x32xf32>) outs(%0 : tensor<1x32xf32>) {
    ^bb0(%in: f32, %out: f32):
      %4 = arith.negf %in : f32
      %5 = math.exp %4 : f32
      %6 = arith.addf %5, %cst : f32
      %7 = arith.divf %cst, %6 : f32
      linalg.yield %7 : f32
    } -> tensor<1x32xf32>
    %2 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%1, %extracted_slice : tensor<1x32xf32>, tensor<1x32xf32>) outs(%0 : tensor<1x32xf32>) {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %4 = arith.mulf %in, %in_1 : f32
      linalg.yield %4 : f32
    } -> tensor<1x32xf32>
    %3 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel"]} ins(%2, %extracted_slice_0 : tensor<1x32xf32>, tensor<1x32xf32>) outs(%0 : tensor<1x32xf32>) {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %4 = arith.mulf %in, %in_1 : f32
      linalg.yield %4 : f32
    } -> tensor<1x32xf32>
    return %3 : tensor<1x32xf32>
  }
  func.func private @linear_6(%arg0: tensor<1x32xf32>, %arg1: tensor<2x1x8x16xi32>, %arg2: tensor<2x1x16xf16>) -> tensor<1x32xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %c255_i32 = arith.constant 255 : i32
    %c128_i32 = arith.constant 128 : i32
    %c8_i32 = arith.constant 8 : i32
    %c16_i32 = arith.constant 16 : i32
    %c24_i32 = arith.constant 24 : i32
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [1, 8, 4] : tensor<1x32xf32> into tensor<1x8x4xf32>
    %0 = tensor.empty() : tensor<2x1x8x16xi32>
    %1 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.andi %in, %c255_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %2 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%1 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.subi %in, %c128_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %3 = tensor.empty() : tensor<2x1x8x16xf32>
    %4 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%2 : tensor<2x1x8x16xi32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %37 = arith.sitofp %in : i32 to f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %extracted_slice = tensor.extract_slice %expanded[0, 0, 0] [1, 8, 1] [1, 1, 1] : tensor<1x8x4xf32> to tensor<1x8x1xf32>
    %5 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%4, %extracted_slice : tensor<2x1x8x16xf32>, tensor<1x8x1xf32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.mulf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %6 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.shrsi %in, %c8_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %7 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%6 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.andi %in, %c255_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %8 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%7 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.subi %in, %c128_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %9 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8 : tensor<2x1x8x16xi32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %37 = arith.sitofp %in : i32 to f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %extracted_slice_0 = tensor.extract_slice %expanded[0, 0, 1] [1, 8, 1] [1, 1, 1] : tensor<1x8x4xf32> to tensor<1x8x1xf32>
    %10 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%9, %extracted_slice_0 : tensor<2x1x8x16xf32>, tensor<1x8x1xf32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.mulf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %11 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%5, %10 : tensor<2x1x8x16xf32>, tensor<2x1x8x16xf32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.addf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %12 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.shrsi %in, %c16_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %13 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.andi %in, %c255_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %14 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%13 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.subi %in, %c128_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %15 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%14 : tensor<2x1x8x16xi32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %37 = arith.sitofp %in : i32 to f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %extracted_slice_1 = tensor.extract_slice %expanded[0, 0, 2] [1, 8, 1] [1, 1, 1] : tensor<1x8x4xf32> to tensor<1x8x1xf32>
    %16 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%15, %extracted_slice_1 : tensor<2x1x8x16xf32>, tensor<1x8x1xf32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.mulf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %17 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%11, %16 : tensor<2x1x8x16xf32>, tensor<2x1x8x16xf32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.addf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %18 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.shrsi %in, %c24_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %19 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%18 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.andi %in, %c255_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %20 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%19 : tensor<2x1x8x16xi32>) outs(%0 : tensor<2x1x8x16xi32>) {
    ^bb0(%in: i32, %out: i32):
      %37 = arith.subi %in, %c128_i32 : i32
      linalg.yield %37 : i32
    } -> tensor<2x1x8x16xi32>
    %21 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%20 : tensor<2x1x8x16xi32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: i32, %out: f32):
      %37 = arith.sitofp %in : i32 to f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %extracted_slice_2 = tensor.extract_slice %expanded[0, 0, 3] [1, 8, 1] [1, 1, 1] : tensor<1x8x4xf32> to tensor<1x8x1xf32>
    %22 = linalg.generic {indexing_maps = [#map7, #map24, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%21, %extracted_slice_2 : tensor<2x1x8x16xf32>, tensor<1x8x1xf32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.mulf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %23 = linalg.generic {indexing_maps = [#map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%17, %22 : tensor<2x1x8x16xf32>, tensor<2x1x8x16xf32>) outs(%3 : tensor<2x1x8x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.addf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x8x16xf32>
    %extracted_slice_3 = tensor.extract_slice %23[0, 0, 0, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x8x16xf32> to tensor<2x1x1x16xf32>
    %collapsed = tensor.collapse_shape %extracted_slice_3 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %extracted_slice_4 = tensor.extract_slice %23[0, 0, 1, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x8x16xf32> to tensor<2x1x1x16xf32>
    %collapsed_5 = tensor.collapse_shape %extracted_slice_4 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %24 = tensor.empty() : tensor<2x1x16xf32>
    %25 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%collapsed, %collapsed_5 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%24 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.addf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x16xf32>
    %extracted_slice_6 = tensor.extract_slice %23[0, 0, 2, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x8x16xf32> to tensor<2x1x1x16xf32>
    %collapsed_7 = tensor.collapse_shape %extracted_slice_6 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %26 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%25, %collapsed_7 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%24 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.addf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x16xf32>
    %extracted_slice_8 = tensor.extract_slice %23[0, 0, 3, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x8x16xf32> to tensor<2x1x1x16xf32>
    %collapsed_9 = tensor.collapse_shape %extracted_slice_8 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %27 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%26, %collapsed_9 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%24 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.addf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x16xf32>
    %extracted_slice_10 = tensor.extract_slice %23[0, 0, 4, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x8x16xf32> to tensor<2x1x1x16xf32>
    %collapsed_11 = tensor.collapse_shape %extracted_slice_10 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %28 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%27, %collapsed_11 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%24 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.addf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x16xf32>
    %extracted_slice_12 = tensor.extract_slice %23[0, 0, 5, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x8x16xf32> to tensor<2x1x1x16xf32>
    %collapsed_13 = tensor.collapse_shape %extracted_slice_12 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %29 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%28, %collapsed_13 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%24 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.addf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x16xf32>
    %extracted_slice_14 = tensor.extract_slice %23[0, 0, 6, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x8x16xf32> to tensor<2x1x1x16xf32>
    %collapsed_15 = tensor.collapse_shape %extracted_slice_14 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %30 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%29, %collapsed_15 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%24 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.addf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x16xf32>
    %extracted_slice_16 = tensor.extract_slice %23[0, 0, 7, 0] [2, 1, 1, 16] [1, 1, 1, 1] : tensor<2x1x8x16xf32> to tensor<2x1x1x16xf32>
    %collapsed_17 = tensor.collapse_shape %extracted_slice_16 [[0], [1, 2], [3]] : tensor<2x1x1x16xf32> into tensor<2x1x16xf32>
    %31 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%30, %collapsed_17 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%24 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.addf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x16xf32>
    %32 = linalg.generic {indexing_maps = [#map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg2 : tensor<2x1x16xf16>) outs(%24 : tensor<2x1x16xf32>) {
    ^bb0(%in: f16, %out: f32):
      %37 = arith.extf %in : f16 to f32
      linalg.yield %37 : f32
    } -> tensor<2x1x16xf32>
    %33 = linalg.generic {indexing_maps = [#map9, #map9, #map9], iterator_types = ["parallel", "parallel", "parallel"]} ins(%31, %32 : tensor<2x1x16xf32>, tensor<2x1x16xf32>) outs(%24 : tensor<2x1x16xf32>) {
    ^bb0(%in: f32, %in_20: f32, %out: f32):
      %37 = arith.mulf %in, %in_20 : f32
      linalg.yield %37 : f32
    } -> tensor<2x1x16xf32>
    %34 = tensor.empty() : tensor<2x16xf32>
    %35 = linalg.fill ins(%cst : f32) outs(%34 : tensor<2x16xf32>) -> tensor<2x16xf32>
    %36 = linalg.generic {indexing_maps = [#map9, #map25], iterator_types = ["parallel", "reduction", "parallel"]} ins(%33 : tensor<2x1x16xf32>) outs(%35 : tensor<2x16xf32>) {
    ^bb0(%in: f32, %out: f32):
      %37 = arith.addf %in, %out : f32
      linalg.yield %37 : f32
    } -> tensor<2x16xf32>
    %collapsed_18 = tensor.collapse_shape %36 [[0, 1]] : tensor<2x16xf32> into tensor<32xf32>
    %expanded_19 = tensor.expand_shape %collapsed_18 [[0, 1]] output_shape [1, 32] : tensor<32xf32> into tensor<1x32xf32>
    return %expanded_19 : tensor<1x32xf32>
  }
}
