// Appends the ICRC to RoCE v2 frames (Ethernet, IPv4 without options, UDP) on a 64-bit AXI-Stream.
// The frames' length fields already count it. Defining IGNORE_TKEEP plants a common mistake.
`timescale 1ns / 1ps

module append_icrc (
    input             clk,
    input             rst,
    input      [63:0] s_tdata,
    input      [ 7:0] s_tkeep,
    input             s_tlast,
    input             s_tvalid,
    output            s_tready,
    output reg [63:0] m_tdata,
    output reg [ 7:0] m_tkeep,
    output reg        m_tlast,
    output reg        m_tvalid,
    input             m_tready
);
  localparam ETHERNET_BYTES = 14;
  // The register after eight 0xFF bytes, which stand for the LRH.
  localparam [31:0] AFTER_LRH = 32'hdebb20e3;

  function [31:0] add_byte(input [31:0] crc, input [7:0] value);
    integer i;
    begin
      add_byte = crc ^ value;
      for (i = 0; i < 8; i = i + 1) add_byte = (add_byte >> 1) ^ (add_byte[0] ? 32'hedb88320 : 0);
    end
  endfunction

  // DSCP and ECN, TTL, the IP and UDP checksums, and the BTH's byte with FECN and BECN.
  function is_variant(input [15:0] at);
    is_variant = at == 15 || at == 22 || at == 24 || at == 25 || at == 40 || at == 41 || at == 46;
  endfunction

  reg [31:0] crc, next_crc;
  reg [15:0] offset;
  // This beat and, if it is the last, the ICRC, which may spill into one more.
  reg [95:0] data;
  reg [11:0] keep;
  reg [31:0] spilled_data;
  reg [ 3:0] spilled_keep;
  integer lane, count;

`ifdef IGNORE_TKEEP
  wire [7:0] crc_lanes = 8'hff;
`else
  wire [7:0] crc_lanes = s_tkeep;
`endif

  always @* begin
    next_crc = crc;
    count = 0;
    for (lane = 0; lane < 8; lane = lane + 1) begin
      count = count + s_tkeep[lane];
      if (crc_lanes[lane] && offset + lane >= ETHERNET_BYTES)
        next_crc = add_byte(next_crc, is_variant(offset + lane) ? 8'hff : s_tdata[8*lane+:8]);
    end
    data = s_tdata;
    keep = s_tkeep;
    if (s_tlast) begin
      data[8*count+:32] = ~next_crc;
      keep[count+:4] = 4'hf;
    end
  end

  wire can_send = !m_tvalid || m_tready;
  assign s_tready = can_send && !spilled_keep;

  always @(posedge clk)
    if (rst) begin
      {m_tvalid, spilled_keep, offset} <= 0;
      crc <= AFTER_LRH;
    end else if (can_send && spilled_keep) begin
      {m_tdata, m_tkeep, m_tlast} <= {32'b0, spilled_data, 4'b0, spilled_keep, 1'b1};
      spilled_keep <= 0;
    end else if (can_send) begin
      m_tvalid <= s_tvalid;
      if (s_tvalid) begin
        {spilled_data, m_tdata} <= data;
        {spilled_keep, m_tkeep} <= keep;
        m_tlast <= s_tlast && !keep[11:8];
        crc <= s_tlast ? AFTER_LRH : next_crc;
        offset <= s_tlast ? 0 : offset + 8;
      end
    end
endmodule
